"""The forward pass of everything but the routed experts. Dimensions are as in `kernels.interface`."""

import math
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Self, TypeAlias

import torch
from torch import Tensor

from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.workers.kernels.interface import Kernels, Matrix, Paging
from moesaic.workers.models.checkpoint.weight_map import GroupedWeights, LayerWeights, Projection
from moesaic.workers.models.experts_interface import Experts
from moesaic.workers.models.model import Model
from moesaic.workers.models.parts import Grouped, Latent, Shared, block_shape, load_matrix, load_vector, rotations
from moesaic.workers.models.spec import GroupedAttention, LatentAttention

# A forward pass pauses in each layer while its rows are with the experts, so that another can run meanwhile.
Pass: TypeAlias = Generator[int, None, Tensor]


def finish(forward: Pass, on_layer: Callable[[], None] = lambda: None) -> Tensor:
    """Run a pass to its end, alone."""
    try:
        while True:
            next(forward)
            on_layer()
    except StopIteration as end:
        rows: Tensor = end.value
        return rows


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor  # [T]
    pagings: list[Paging]  # a second one is for the layers with a window
    wanted: Tensor  # the tokens, by their place in the step, whose logits will be needed

    @classmethod
    def of(cls, tokens: Tensor, starts: Tensor, blocks: Tensor, wanted: Tensor) -> Self:
        """`tokens` has rows of ids, positions, and slots for each of the tables in `blocks`."""
        token_ids, positions, *slots = tokens
        return cls(
            token_ids, [Paging(positions, own, starts, table) for own, table in zip(slots, blocks, strict=True)], wanted
        )


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    attention: Grouped | Latent
    table: int  # of blocks
    cache: int  # its place in a block
    expert_norm: Tensor
    gate: Matrix | None
    merit_bias: Tensor | None
    shared: Shared | None


class Decoder:
    def __init__(self, model: Model, kernels: Kernels, max_positions: int, streaming: bool = False) -> None:
        """A `streaming` decoder holds one layer at a time, and can run only once."""
        spec, weights = model.spec, model.weights
        self.spec = spec
        self.kernels = kernels
        self.block_shape = block_shape(kernels, spec.attention)  # in one layer
        self.block_bytes = spec.block_layers * math.prod(self.block_shape) * kernels.dtype.itemsize
        self.most_blocks = blocks_for(max_positions)  # of one sequence
        self.tables = 2 if spec.freed_window else 1
        self._rotations = rotations(spec.rope, max_positions).to(kernels.device)
        self._embedding = load_matrix(kernels, Projection((weights.embedding,)))
        layers = map(self._load_layer, range(spec.depth), weights.stack)
        self._layers: Iterable[_Layer] = layers if streaming else list(layers)
        self._final_norm = load_vector(kernels, weights.final_norm)
        is_tied = weights.head == weights.embedding
        self._head = self._embedding if is_tied else load_matrix(kernels, Projection((weights.head,)))

    def forward(self, batch: Batch, cache: list[Tensor], experts: Experts) -> Pass:
        """Extend the cache by the batch, and return the final rows of its wanted tokens."""
        embedded = self.embed(batch.token_ids)
        return self.run_layers(embedded, torch.zeros_like(embedded), batch, cache, experts)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.kernels.lookup(self._embedding, token_ids)

    def run_layers(
        self, embedded: Tensor, residual: Tensor, batch: Batch, cache: list[Tensor], experts: Experts
    ) -> Pass:
        """`residual` starts at zero. For a decode step, this calls nothing but kernels."""
        kernels, spec, routed = self.kernels, self.spec, 0
        # Each part's result, `delta`, joins the residual stream inside the next norm.
        delta, scale = embedded, spec.embedding_scale
        for index, layer in enumerate(self._layers):
            rows = kernels.add_norm(residual, delta, scale, layer.attention_norm, spec.norm_eps)
            paging = batch.pagings[layer.table % len(batch.pagings)]  # one table does for a lone prefill
            rows = layer.attention.attend(rows, self._rotations, paging, cache[layer.cache])
            if index == spec.depth - 1 and len(batch.wanted) < len(rows):
                # The cache is complete, so from here on only the wanted tokens matter.
                rows, residual = rows[batch.wanted], residual[batch.wanted]
            delta, scale = kernels.linear(rows, layer.attention.output), spec.residual_scale

            rows = kernels.add_norm(residual, delta, scale, layer.expert_norm, spec.norm_eps)
            if not layer.gate:
                assert layer.shared
                delta = layer.shared.run(rows)
                continue
            handle = experts.dispatch(routed, rows, *kernels.gate(rows, layer.gate, spec.routing, layer.merit_bias))
            if layer.shared:  # while those rows are away
                kernels.add_norm(residual, layer.shared.run(rows), scale, layer.expert_norm, spec.norm_eps)
                if not experts.is_local:
                    kernels.rest()
            yield routed
            delta, routed = experts.combine(handle), routed + 1
        return kernels.add_norm(residual, delta, scale, self._final_norm, spec.norm_eps)

    def logits(self, rows: Tensor) -> Tensor:
        return self.kernels.linear(rows, self._head).div_(self.spec.logit_divisor)

    def _load_layer(self, index: int, weights: LayerWeights) -> _Layer:
        kernels, spec, routed = self.kernels, self.spec, weights.routed
        tables = [int(bool(spec.freed_window) and layer in spec.windowed_layers) for layer in range(index + 1)]
        attention: Grouped | Latent
        if isinstance(weights.attention, GroupedWeights):
            assert isinstance(spec.attention, GroupedAttention)
            window = spec.window * (index in spec.windowed_layers)
            attention = Grouped(kernels, spec.attention, weights.attention, spec.norm_eps, window)
        else:
            assert isinstance(spec.attention, LatentAttention)
            attention = Latent(kernels, spec.attention, weights.attention)
        return _Layer(
            attention_norm=load_vector(kernels, weights.attention_norm),
            attention=attention,
            table=tables[-1],
            cache=tables[:-1].count(tables[-1]),
            expert_norm=load_vector(kernels, weights.expert_norm),
            gate=load_matrix(kernels, routed.gate) if routed else None,
            merit_bias=load_vector(kernels, routed.merit_bias) if routed and routed.merit_bias else None,
            shared=Shared(kernels, weights.shared, weights.shared_gate) if weights.shared else None,
        )
