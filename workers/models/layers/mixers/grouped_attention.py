"""Grouped-query attention, with or without a sliding window. Multi-head attention is the case of one head a group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import Heads, int8_part_bytes
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.stored_formats import pick
from moesaic.workers.models.checkpoint.weight_map import Projection
from moesaic.workers.models.layers.cache_spec import CacheSpec
from moesaic.workers.models.layers.layer import AttendPart, Cache, Costs
from moesaic.workers.models.layers.norm import Norm
from moesaic.workers.models.layers.rope import Rope, RotaryPositions

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.kernels.interface import Kernels
    from moesaic.workers.models.layers.loader import Loader


@dataclass(frozen=True)
class GroupedAttention:
    """A mixer whose query heads share KV heads in groups."""

    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int = 0
    qkv_bias: bool = False
    output_bias: bool = False
    norms: Literal["none", "head", "whole"] = "none"  # of queries and keys, before RoPE
    norm_eps: float = 0.0
    clip: float = 0.0  # the limit on queries, keys and values, if not 0
    sinks: bool = False
    norm_offset: float = 0.0  # 1 if the norms' weights are stored around 0
    norms_values: bool = False  # each head's too, without weights
    values_from_keys: bool = False  # whether the keys' matrix gives the values too
    gated: bool = False  # whether each head's queries are followed by gates, whose sigmoid scales its result
    module: str = "self_attn"
    int8_cache: bool = False

    def __post_init__(self) -> None:
        if self.query_heads % self.kv_heads:
            raise CheckpointError(f"config.json's {self.query_heads} heads cannot share {self.kv_heads} KV heads")
        if self.head_dim % 2 or self.head_dim > 512:
            raise CheckpointError(f"heads of width {self.head_dim} are not supported: only even widths up to 512")
        self.rope.check_fits(self.head_dim)

    @property
    def heads(self) -> Heads:
        return Heads(self.query_heads, self.kv_heads, self.head_dim, self.window)

    @property
    def cache(self) -> CacheSpec:
        int8_bytes = 2 * self.kv_heads * int8_part_bytes(self.head_dim) if self.int8_cache else 0
        return CacheSpec((2, self.kv_heads, self.head_dim), self.window, int8_bytes=int8_bytes)

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache,)

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def heads_sharing_keys(self) -> int:
        return self.query_heads // self.kv_heads

    @property
    def separable_heads(self) -> int:
        return 0 if self.window or self.int8_cache else self.kv_heads

    @property
    def token_bytes(self) -> int:
        """A token's queries and its result, at two bytes an element. That happens to equal `pair_flops`."""
        return self.pair_flops

    @property
    def pair_flops(self) -> int:
        """The arithmetic for one token to attend to one other."""
        return 4 * self.query_heads * self.head_dim

    def matrix_elements(self, width: int) -> int:
        return ((3 if self.gated else 2) * self.query_heads + 2 * self.kv_heads) * self.head_dim * width

    def costs(self, context: float, element_bytes: int) -> Costs:
        tokens = self.cache.tokens_seen(context)
        return Costs(tokens * self.cache.entry_bytes(element_bytes), tokens * self.pair_flops)

    def block_shapes(self, kernels: Kernels) -> list[tuple[int, ...]]:
        return [kernels.block_shape(self.heads)]

    def locate(self, tensors: LayerTensors) -> GroupedWeights:
        queries = self.query_heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        query_projection, gates = self._queries_and_gates(tensors)
        names = "k_proj", "k_proj" if self.values_from_keys else "v_proj"
        parts = [query_projection, *(self._projection(tensors, name, keys) for name in names)]
        norm_lengths = {"none": {}, "head": dict.fromkeys("qk", self.head_dim), "whole": {"q": queries, "k": keys}}
        return GroupedWeights(
            spec=self,
            qkv=Projection(
                tuple(weight for part in parts for weight in part.weights),
                tuple(bias for part in parts for bias in part.biases),
            ),
            gates=gates,
            output=tensors.projection({f"{self.module}.o_proj": tensors.width}, queries, self.output_bias),
            norms=tuple(
                Norm(tensors.tensor(f"{self.module}.{part}_norm.weight", length), self.norm_offset)
                for part, length in norm_lengths[self.norms].items()
            ),
            sinks=tensors.tensor(f"{self.module}.sinks", self.query_heads) if self.sinks else None,
        )

    def _projection(self, tensors: LayerTensors, name: str, outputs: int) -> Projection:
        return tensors.projection({f"{self.module}.{name}": outputs}, tensors.width, self.qkv_bias)

    def _queries_and_gates(self, tensors: LayerTensors) -> tuple[Projection, Projection | None]:
        dim = self.head_dim
        stored = self._projection(tensors, "q_proj", self.query_heads * dim * (2 if self.gated else 1))
        if not self.gated:
            return stored, None

        def half(first: int) -> Projection:
            rows = tuple(2 * head * dim + first + row for head in range(self.query_heads) for row in range(dim))
            return Projection(*(tuple(pick(own, rows) for own in part) for part in (stored.weights, stored.biases)))

        return half(0), half(dim)


@dataclass(frozen=True)
class GroupedWeights:
    """Where a grouped-query attention's weights lie."""

    spec: GroupedAttention
    qkv: Projection
    gates: Projection | None
    output: Projection
    norms: tuple[Norm, ...]  # of queries and keys, if any
    sinks: Extent | None

    def memory_bytes(self, element_bytes: int) -> int:
        return sum(own.memory_bytes(element_bytes) for own in (self.qkv, self.gates, self.output) if own)

    def load(self, loader: Loader) -> _GroupedMixer:
        return _GroupedMixer(self, loader)


class _GroupedMixer:
    def __init__(self, weights: GroupedWeights, loader: Loader) -> None:
        from moesaic.workers.kernels.elementwise.reference import Elementwise

        self._kernels = loader.kernels
        self._elementwise = loader.kernels.extension(Elementwise)
        self._spec = spec = weights.spec
        self._heads = spec.heads
        self._rotations = loader.rotations(spec.rope)
        self._qkv = loader.matrix(weights.qkv)
        self._gates = loader.matrix(weights.gates) if weights.gates else None
        self._norms = [norm.load(loader) for norm in weights.norms]
        if spec.norms_values:
            self._norms.append(self._norms[0].new_ones(spec.head_dim))
        self._sinks = loader.vector(weights.sinks) if weights.sinks else None
        self.output = loader.matrix(weights.output)

    def mix(self, rows: Tensor, caches: Sequence[Cache]) -> Tensor:
        return self.close_heads(rows, self.open_heads(rows, caches)(0, 1))

    def open_heads(self, rows: Tensor, caches: Sequence[Cache]) -> AttendPart:
        [(paging, cache)] = caches
        kernels = self._kernels
        spec = self._spec
        qkv = kernels.linear(rows, self._qkv)
        if self._norms or spec.clip:
            kernels.norm_heads(qkv, self._heads, self._norms, spec.norm_eps, spec.clip)
        rotations, turning = self._rotations, paging
        if rotary := paging.derived.get(RotaryPositions):
            rotations, positions = rotary.select(rotations)
            turning = replace(paging, positions=positions)
        queries = kernels.rope(qkv, self._heads, rotations, turning, cache)

        def attend(part: int, parts: int) -> Tensor:
            if parts == 1:
                return kernels.attend(queries, self._heads, spec.scale, paging, cache, self._sinks)
            heads = replace(self._heads, query_heads=spec.query_heads // parts, kv_heads=spec.kv_heads // parts)
            own = queries.chunk(parts, dim=1)[part].contiguous()
            sinks = None if self._sinks is None else self._sinks.chunk(parts)[part].clone()
            return kernels.attend(own, heads, spec.scale, *kernels.some_heads(paging, cache, part, parts), sinks)

        return attend

    def close_heads(self, rows: Tensor, attended: Tensor) -> Tensor:
        if not self._gates:
            return attended
        return self._elementwise.gate_rows(attended, self._kernels.linear(rows, self._gates))
