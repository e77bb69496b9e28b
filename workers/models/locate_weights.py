"""Finding in a checkpoint every weight that a `ModelSpec` calls for."""

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint.find_matrix import Matrices
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.stored_formats import Weight, pick
from moesaic.workers.models.checkpoint.weight_map import (
    ExpertWeights,
    GroupedWeights,
    LatentWeights,
    LayerWeights,
    ModelWeights,
    Projection,
    RoutedWeights,
)
from moesaic.workers.models.spec import GroupedAttention, LatentAttention, ModelSpec

_MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


def locate(spec: ModelSpec, matrices: Matrices) -> ModelWeights:
    checkpoint = matrices.checkpoint
    embedding = checkpoint.tensor("model.embed_tokens.weight", spec.vocab_size, spec.width)
    if "lm_head" in matrices:
        head = matrices.find("lm_head", spec.vocab_size, spec.width)
    elif spec.tied_embeddings:
        head = embedding
    else:
        raise CheckpointError("the checkpoint has no lm_head.weight, and config.json does not tie it to the embeddings")
    stack = tuple(_Layer(spec, matrices, index).locate() for index in range(spec.depth))
    return ModelWeights(embedding, stack, checkpoint.tensor("model.norm.weight", spec.width), head)


class _Layer:
    """Names are within the layer."""

    def __init__(self, spec: ModelSpec, matrices: Matrices, index: int) -> None:
        self._spec, self._matrices, self._checkpoint = spec, matrices, matrices.checkpoint
        self._is_dense, self._prefix = index in spec.dense_layers, f"model.layers.{index}."

    def locate(self) -> LayerWeights:
        spec, names, own = self._spec, self._spec.names, self._spec.attention
        first_norm, norm = (
            self._vector(f"{name}_layernorm.weight", spec.width) for name in ("input", "post_attention")
        )
        attention = self._grouped(own) if isinstance(own, GroupedAttention) else self._latent(own)
        if self._is_dense:
            return LayerWeights(first_norm, attention, norm, None, self._expert(_MLP, spec.dense_width), None)
        shared = self._expert(names.shared, spec.shared_width) if spec.shared_width else None
        gate = self._projection(spec.width, False, {names.shared_gate: 1}) if shared and names.shared_gate else None
        return LayerWeights(first_norm, attention, norm, self._routed(norm), shared, gate)

    def _vector(self, name: str, length: int) -> Extent:
        return self._checkpoint.tensor(self._prefix + name, length)

    def _matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        return self._matrices.find(self._prefix + name, outputs, inputs)

    def _projection(self, inputs: int, biased: bool, outputs: dict[str, int]) -> Projection:
        weights = tuple(self._matrix(name, count, inputs) for name, count in outputs.items())
        return Projection(weights, tuple(self._vector(f"{n}.bias", count) for n, count in outputs.items() if biased))

    def _grouped(self, own: GroupedAttention) -> GroupedWeights:
        width, queries, keys = self._spec.width, own.query_heads * own.head_dim, own.kv_heads * own.head_dim
        outputs = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        lengths = {"none": (), "head": (own.head_dim, own.head_dim), "whole": (queries, keys)}[own.norms]
        return GroupedWeights(
            qkv=self._projection(width, own.qkv_bias, outputs),
            output=self._projection(queries, own.output_bias, {"self_attn.o_proj": width}),
            norms=tuple(self._vector(f"self_attn.{of}_norm.weight", n) for of, n in zip("qk", lengths, strict=False)),
            sinks=self._vector("self_attn.sinks", own.query_heads) if own.sinks else None,
        )

    def _latent(self, own: LatentAttention) -> LatentWeights:
        """Rows are reordered so that an element rotates with the one half a rotary part further on."""
        width, heads, head_dim = self._spec.width, own.query_heads, own.plain_dim + own.rotary_dim
        turns = (
            [*range(0, own.rotary_dim, 2), *range(1, own.rotary_dim, 2)] if own.interleaved else range(own.rotary_dim)
        )
        down = None
        if own.query_rank:
            first = self._projection(width, own.bias, {"self_attn.q_a_proj": own.query_rank})
            down = first, self._vector("self_attn.q_a_layernorm.weight", own.query_rank)
        queries = self._matrix(f"self_attn.q{'_b' * bool(down)}_proj", heads * head_dim, own.query_rank or width)
        starts = range(0, heads * head_dim, head_dim)
        latent = self._projection(width, own.bias, {"self_attn.kv_a_proj_with_mqa": own.cached_elements})
        order = (*range(own.rank), *(own.rank + turn for turn in turns))
        return LatentWeights(
            query_down=down,
            plain_queries=Projection((pick(queries, tuple(at + i for at in starts for i in range(own.plain_dim))),)),
            rotary_queries=Projection((pick(queries, tuple(at + own.plain_dim + i for at in starts for i in turns)),)),
            latent=Projection(
                *(tuple(pick(part, order) for part in parts) for parts in (latent.weights, latent.biases))
            ),
            latent_norm=self._vector("self_attn.kv_a_layernorm.weight", own.rank),
            expansion=self._matrix("self_attn.kv_b_proj", heads * (own.plain_dim + own.value_dim), own.rank),
            output=self._projection(heads * own.value_dim, own.bias, {"self_attn.o_proj": width}),
        )

    def _routed(self, norm: Extent) -> RoutedWeights:
        spec, names = self._spec, self._spec.names
        places = [(moe, f"{moe}.{gate}") for moe in names.moe for gate in names.gate]
        moe, gate = next((place for place in places if self._prefix + place[1] in self._matrices), places[0])
        bias = self._vector(f"{gate}.e_score_correction_bias", spec.experts) if spec.routing.sigmoid else None
        return RoutedWeights(
            norm, self._projection(spec.width, spec.gate_bias, {gate: spec.experts}), bias, self._experts(moe)
        )

    def _expert(self, names: tuple[str, ...], inner: int) -> ExpertWeights:
        width, down = self._spec.width, self._matrix(names[-1], self._spec.width, inner)
        if len(names) == 3:
            return ExpertWeights(self._matrix(names[0], inner, width), self._matrix(names[1], inner, width), down)
        both = self._matrix(names[0], 2 * inner, width)
        return ExpertWeights(pick(both, range(inner)), pick(both, range(inner, 2 * inner)), down)

    def _experts(self, moe: str) -> tuple[ExpertWeights, ...]:
        spec, names, inner, experts = self._spec, self._spec.names, self._spec.expert_width, range(self._spec.experts)
        stacks = [[f"{self._prefix}{moe}.{name}" for name in pair] for pair in names.fused]
        if names.interleaved:
            return self._interleaved(*stacks[0])
        if not (stored := next((pair for pair in stacks if pair[0] in self._checkpoint), None)):
            return tuple(self._expert(tuple(f"{moe}.experts.{e}.{n}" for n in names.expert), inner) for e in experts)
        both = self._checkpoint.tensor(stored[0], spec.experts, 2 * inner, spec.width)
        down = self._checkpoint.tensor(stored[1], spec.experts, spec.width, inner)
        return tuple(
            ExpertWeights(both.row(e).rows(0, inner), both.row(e).rows(inner, 2 * inner), down.row(e)) for e in experts
        )

    def _interleaved(self, both_name: str, down_name: str) -> tuple[ExpertWeights, ...]:
        spec, checkpoint, count, inner = self._spec, self._checkpoint, self._spec.experts, self._spec.expert_width

        def stack(name: str, outputs: int, inputs: int, parts: int) -> list[tuple[list[Weight], list[Weight]]]:
            """For each expert, the matrices and the biases of the parts that take turns in it."""
            is_plain, biases = f"{name}_blocks" not in checkpoint, checkpoint.tensor(f"{name}_bias", count, outputs)
            if is_plain:
                matrices: list[Weight] = list(map(checkpoint.tensor(name, count, inputs, outputs).row, range(count)))
            else:
                matrices = self._matrices.find_mxfp4(name, count, outputs, inputs)
            turns = [range(first, outputs, parts) for first in range(parts)]
            return [
                ([pick(matrix, rows, is_plain) for rows in turns], [pick(biases.row(e), rows) for rows in turns])
                for e, matrix in enumerate(matrices)
            ]

        pairs = zip(stack(both_name, 2 * inner, spec.width, 2), stack(down_name, spec.width, inner, 1), strict=True)
        return tuple(
            ExpertWeights(gate, up, down, (*both_biases, *down_biases), spec.clamp)
            for ((gate, up), both_biases), ([down], down_biases) in pairs
        )
