"""DeepSeek's multi-head latent attention (MLA)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import int8_part_bytes
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.stored_formats import TransposedHeads, pick
from moesaic.workers.models.checkpoint.weight_map import Projection, TransposedProjection
from moesaic.workers.models.layers.cache_spec import CacheSpec
from moesaic.workers.models.layers.layer import AttendPart, Cache, Costs
from moesaic.workers.models.layers.rope import Rope

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.kernels.interface import Kernels
    from moesaic.workers.models.layers.loader import Loader

_NORM_EPS = 1e-6  # whatever the model's other norms have


@dataclass(frozen=True)
class LatentAttention:
    """A mixer that caches one latent and one rotated key for a token. Each head's key and value follow from those."""

    query_heads: int
    query_rank: int  # 0 if queries come straight from the rows
    rank: int  # of the latent
    plain_dim: int  # the part of a head's query and key that does not rotate
    value_dim: int
    scale: float
    rope: Rope
    bias: bool
    interleaved: bool  # whether neighbouring elements rotate together
    int8_cache: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.rank % 2:
            raise CheckpointError(f"a kv_lora_rank of {self.rank} is not supported: only even ones")
        self.rope.check_fits(self.head_dim)

    @property
    def head_dim(self) -> int:
        return self.plain_dim + self.rope.dim

    @property
    def cache(self) -> CacheSpec:
        int8_bytes = int8_part_bytes(self.rank) + int8_part_bytes(self.rope.dim) if self.int8_cache else 0
        return CacheSpec((self.rank + self.rope.dim,), int8_bytes=int8_bytes)

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache,)

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def heads_sharing_keys(self) -> int:
        return self.query_heads

    @property
    def separable_heads(self) -> int:
        """Every head reads the same latents, so splitting divides the arithmetic but not the reads."""
        return self.query_heads

    @property
    def token_bytes(self) -> int:
        """A token's queries and its result, at two bytes an element. That happens to equal `pair_flops`."""
        return self.pair_flops

    @property
    def pair_flops(self) -> int:
        """The arithmetic for one token to attend to one other."""
        return 2 * self.query_heads * (2 * self.rank + self.rope.dim)

    def matrix_elements(self, width: int) -> int:
        narrowing = (self.query_rank + self.cache.elements) * width
        queries = self.query_heads * self.head_dim * (self.query_rank or width)
        output = self.query_heads * self.value_dim * width
        expansion = self.query_heads * self.rank * (self.plain_dim + self.value_dim)
        return narrowing + queries + expansion + output

    def costs(self, context: float, element_bytes: int) -> Costs:
        tokens = self.cache.tokens_seen(context)
        return Costs(tokens * self.cache.entry_bytes(element_bytes), tokens * self.pair_flops)

    def block_shapes(self, kernels: Kernels) -> list[tuple[int, ...]]:
        return [(BLOCK_TOKENS, self.cache.elements)]

    def locate(self, tensors: LayerTensors) -> LatentWeights:
        """Matrix rows are reordered so that an element rotates with the one half a rotary part further on."""
        width = tensors.width
        heads = self.query_heads
        rotary = range(self.rope.dim)
        rotary_order = [*rotary[::2], *rotary[1::2]] if self.interleaved else rotary
        query_down = None
        if self.query_rank:
            down = tensors.projection({"self_attn.q_a_proj": self.query_rank}, width, self.bias)
            query_down = down, tensors.tensor("self_attn.q_a_layernorm.weight", self.query_rank)
        query_module = "self_attn.q_b_proj" if query_down else "self_attn.q_proj"
        queries = tensors.matrix(query_module, heads * self.head_dim, self.query_rank or width)
        head_starts = range(0, heads * self.head_dim, self.head_dim)
        plain_rows = tuple(start + index for start in head_starts for index in range(self.plain_dim))
        rotary_rows = tuple(start + self.plain_dim + index for start in head_starts for index in rotary_order)
        latent = tensors.projection({"self_attn.kv_a_proj_with_mqa": self.cache.elements}, width, self.bias)
        latent_rows = (*range(self.rank), *(self.rank + index for index in rotary_order))
        # From a latent to each head's plain key and its value.
        head_rows = self.plain_dim + self.value_dim
        expansion = tensors.matrix("self_attn.kv_b_proj", heads * head_rows, self.rank)
        value_rows = tuple(row for row in range(heads * head_rows) if row % head_rows >= self.plain_dim)
        return LatentWeights(
            spec=self,
            query_down=query_down,
            plain_queries=Projection((pick(queries, plain_rows),)),
            rotary_queries=Projection((pick(queries, rotary_rows),)),
            latent=Projection(
                tuple(pick(weight, latent_rows) for weight in latent.weights),
                tuple(pick(bias, latent_rows) for bias in latent.biases),
            ),
            latent_norm=tensors.tensor("self_attn.kv_a_layernorm.weight", self.rank),
            keys=TransposedProjection(TransposedHeads((heads * self.rank, self.plain_dim), expansion, heads)),
            values=Projection((pick(expansion, value_rows),)),
            output=tensors.projection({"self_attn.o_proj": width}, heads * self.value_dim, self.bias),
        )


@dataclass(frozen=True)
class LatentWeights:
    """Where a latent attention's weights lie."""

    spec: LatentAttention
    query_down: tuple[Projection, Extent] | None  # with its norm
    plain_queries: Projection
    rotary_queries: Projection
    latent: Projection
    latent_norm: Extent
    keys: TransposedProjection  # from each head's plain query to a latent
    values: Projection  # from a latent to each head's value
    output: Projection

    def memory_bytes(self, element_bytes: int) -> int:
        projections = [self.plain_queries, self.rotary_queries, self.latent, self.values, self.output]
        if self.query_down:
            projections.append(self.query_down[0])
        return self.keys.memory_bytes(element_bytes) + sum(own.memory_bytes(element_bytes) for own in projections)

    def load(self, loader: Loader) -> LatentMixer:
        return LatentMixer(self, loader)


class LatentMixer:
    """The absorbed form, for prefill too: a head's key matrix is applied to its query, and its value matrix after the
    attention, so no key or value is ever expanded.
    """

    def __init__(self, weights: LatentWeights, loader: Loader) -> None:
        self._kernels = loader.kernels
        self._spec = spec = weights.spec
        self._rotations = loader.rotations(spec.rope)
        down = weights.query_down
        self._query_down = (loader.matrix(down[0]), loader.vector(down[1])) if down else None
        self._plain_queries = loader.matrix(weights.plain_queries)
        self._rotary_queries = loader.matrix(weights.rotary_queries)
        self._latent = loader.matrix(weights.latent)
        self._norm = loader.vector(weights.latent_norm)
        self._absorb = loader.transposed(weights.keys)
        self._values = loader.matrix(weights.values, spec.query_heads)
        self.output = loader.matrix(weights.output)

    def mix(self, rows: Tensor, caches: Sequence[Cache]) -> Tensor:
        return self.close_heads(rows, self.open_heads(rows, caches)(0, 1))

    def open_heads(self, rows: Tensor, caches: Sequence[Cache]) -> AttendPart:
        paging, cache = caches[0]
        kernels = self._kernels
        source = rows
        if self._query_down:
            narrow = kernels.linear(rows, self._query_down[0])
            source = kernels.add_norm(narrow, narrow, 0.0, self._query_down[1], _NORM_EPS)
        absorbed = self._absorb(kernels.linear(source, self._plain_queries, True))
        queries = kernels.linear(source, self._rotary_queries)
        latents = kernels.linear(rows, self._latent)
        rotated = kernels.rope_latent(queries, latents, self._norm, _NORM_EPS, self._rotations, paging, cache)
        halves = [own.view(len(rows), self._spec.query_heads, -1) for own in (absorbed, rotated)]

        def attend(part: int, parts: int) -> Tensor:
            first, second = halves if parts == 1 else (own.chunk(parts, dim=1)[part].contiguous() for own in halves)
            return self._attend(first, second, rows, source, caches)

        return attend

    def close_heads(self, rows: Tensor, attended: Tensor) -> Tensor:
        return self._kernels.linear(attended, self._values, True)

    def _attend(
        self, absorbed: Tensor, rotated: Tensor, rows: Tensor, query_source: Tensor, caches: Sequence[Cache]
    ) -> Tensor:
        """Attend over the cache. `rows` and `query_source` are there for the sparse subclass."""
        return self._kernels.attend_latent(absorbed, rotated, self._spec.scale, *caches[0])
