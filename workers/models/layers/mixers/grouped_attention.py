"""Grouped-query attention, with or without a sliding window. Multi-head attention is the case of one head a group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import Heads
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.weight_map import Projection
from moesaic.workers.models.layers.cache_spec import CacheSpec
from moesaic.workers.models.layers.layer import Cache, Costs
from moesaic.workers.models.layers.rope import Rope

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

    unquantized_elements = 0

    def __post_init__(self) -> None:
        if self.query_heads % self.kv_heads:
            raise CheckpointError(f"config.json's {self.query_heads} heads cannot share {self.kv_heads} KV heads")
        if self.head_dim % 2 or self.head_dim > 256:
            raise CheckpointError(f"heads of width {self.head_dim} are not supported: only even widths up to 256")
        self.rope.check_fits(self.head_dim)

    @property
    def heads(self) -> Heads:
        return Heads(self.query_heads, self.kv_heads, self.head_dim, self.window)

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec((2, self.kv_heads, self.head_dim), self.window)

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
    def token_bytes(self) -> int:
        """A token's queries and its result have as many bytes as it takes operations to attend to one key."""
        return self.pair_flops

    @property
    def pair_flops(self) -> int:
        """The arithmetic for one token to attend to one other."""
        return 4 * self.query_heads * self.head_dim

    def matrix_elements(self, width: int) -> int:
        return 2 * (self.query_heads + self.kv_heads) * self.head_dim * width

    def costs(self, context: float, element_bytes: int) -> Costs:
        tokens = self.cache.tokens_seen(context)
        return Costs(tokens * self.cache.elements * element_bytes, tokens * self.pair_flops)

    def block_shapes(self, kernels: Kernels) -> list[tuple[int, ...]]:
        return [kernels.block_shape(self.heads)]

    def locate(self, tensors: LayerTensors) -> GroupedWeights:
        queries = self.query_heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        outputs = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        norm_lengths = {"none": {}, "head": dict.fromkeys("qk", self.head_dim), "whole": {"q": queries, "k": keys}}
        return GroupedWeights(
            spec=self,
            qkv=tensors.projection(outputs, tensors.width, self.qkv_bias),
            output=tensors.projection({"self_attn.o_proj": tensors.width}, queries, self.output_bias),
            norms=tuple(
                tensors.tensor(f"self_attn.{part}_norm.weight", length)
                for part, length in norm_lengths[self.norms].items()
            ),
            sinks=tensors.tensor("self_attn.sinks", self.query_heads) if self.sinks else None,
        )


@dataclass(frozen=True)
class GroupedWeights:
    """Where a grouped-query attention's weights lie."""

    spec: GroupedAttention
    qkv: Projection
    output: Projection
    norms: tuple[Extent, ...]  # of queries and keys, if any
    sinks: Extent | None

    def memory_bytes(self, element_bytes: int) -> int:
        return self.qkv.memory_bytes(element_bytes) + self.output.memory_bytes(element_bytes)

    def load(self, loader: Loader) -> _GroupedMixer:
        return _GroupedMixer(self, loader)


class _GroupedMixer:
    def __init__(self, weights: GroupedWeights, loader: Loader) -> None:
        self._kernels = loader.kernels
        self._spec = spec = weights.spec
        self._heads = spec.heads
        self._rotations = loader.rotations(spec.rope)
        self._qkv = loader.matrix(weights.qkv)
        self._norms = [loader.vector(norm) for norm in weights.norms]
        self._sinks = loader.vector(weights.sinks) if weights.sinks else None
        self.output = loader.matrix(weights.output)

    def mix(self, rows: Tensor, caches: Sequence[Cache]) -> Tensor:
        [(paging, cache)] = caches
        kernels = self._kernels
        spec = self._spec
        qkv = kernels.linear(rows, self._qkv)
        if self._norms or spec.clip:
            kernels.norm_heads(qkv, self._heads, self._norms, spec.norm_eps, spec.clip)
        queries = kernels.rope(qkv, self._heads, self._rotations, paging, cache)
        return kernels.attend(queries, self._heads, spec.scale, paging, cache, self._sinks)
