"""DeepSeek-V4's attention: over a window of tokens and, in most layers, over compressed entries of all earlier ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.sparse.arguments import Entries, HeadRule
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.weight_map import Projection
from moesaic.workers.models.layers.cache_spec import CacheSpec
from moesaic.workers.models.layers.layer import Cache, Costs
from moesaic.workers.models.layers.mixers.compressor import Compressor, CompressorWeights, LoadedCompressor
from moesaic.workers.models.layers.mixers.indexer import Indexer, IndexerWeights, LoadedIndexer, check_head_dim
from moesaic.workers.models.layers.rope import Rope

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.kernels.interface import Kernels
    from moesaic.workers.models.layers.loader import Loader

# Each part's name as published, and in transformers.
_NAMES = {
    "attn_sink": "sinks",
    "wq_a": "q_a_proj",
    "q_norm.weight": "q_a_norm.weight",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "kv_norm.weight": "kv_norm.weight",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "compressor": "compressor",
    "indexer.compressor": "compressor.indexer",
    "indexer.wq_b": "compressor.indexer.q_b_proj",
    "indexer.weights_proj": "compressor.indexer.scorer.weights_proj",
}
_MISNAMED_NORM = "attn.norm.weight"  # what transformers calls kv_norm when it is asked for the published names


@dataclass(frozen=True)
class CompressedAttention:
    """A mixer whose heads all share one entry for a token or a group of tokens, as both key and value.

    The end of an entry is rotated, so the end of each head's result is rotated back by the token's own position.
    """

    query_heads: int
    head_dim: int
    query_rank: int
    window: int
    output_groups: int  # of heads, each of which is narrowed by a matrix of its own
    output_rank: int  # of each group
    rope: Rope
    eps: float
    compressor: Compressor | None = None
    indexer: Indexer | None = None  # without one, a token attends to every compressed entry

    def __post_init__(self) -> None:
        check_head_dim("head_dim", self.head_dim)
        self.rope.check_fits(min(self.head_dim, self.indexer.dim) if self.indexer else self.head_dim)
        if self.query_heads % self.output_groups:
            raise CheckpointError(f"config.json puts {self.query_heads} heads in {self.output_groups} output groups")

    @property
    def compressors(self) -> tuple[Compressor, ...]:
        """The attention's own, and then that of the indexer's keys."""
        if not self.compressor:
            return ()
        return (self.compressor, replace(self.compressor, dim=self.indexer.dim)) if self.indexer else (self.compressor,)

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return CacheSpec((self.head_dim,), self.window), *(cache for own in self.compressors for cache in own.caches)

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def heads_sharing_keys(self) -> int:
        return self.query_heads

    @property
    def separable_heads(self) -> int:
        return 0

    @property
    def query_elements(self) -> int:
        return self.query_heads * self.head_dim

    @property
    def token_bytes(self) -> int:
        """The queries as floats and as rows, and the result before and after it is rotated back."""
        return 10 * self.query_elements + (self.indexer.token_bytes if self.indexer else 0)

    def matrix_elements(self, width: int) -> int:
        queries = self.query_rank * (width + self.query_elements)
        entries = width * (self.head_dim + sum(own.projected for own in self.compressors))
        indexing = self.indexer.matrix_elements(width, self.query_rank) if self.indexer else 0
        return queries + entries + indexing + self.output_rank * (self.query_elements + self.output_groups * width)

    def costs(self, context: float, element_bytes: int) -> Costs:
        far = context / self.compressor.ratio if self.compressor else 0
        parts = [own.costs for own in self.compressors]
        if self.indexer:
            parts.append(self.indexer.costs(far, element_bytes))
            far = min(far, self.indexer.top_k)
        seen = min(context, self.window) + far
        parts.append(Costs(seen * self.head_dim * element_bytes, seen * 4 * self.query_elements))
        return Costs(sum(own.cache_bytes for own in parts), sum(own.flops for own in parts))

    def block_shapes(self, kernels: Kernels) -> list[tuple[int, ...]]:
        return [(own.block_entries, own.elements) for own in self.caches]

    def locate(self, tensors: LayerTensors) -> CompressedWeights:
        is_published = tensors.has_tensor("attn.attn_sink") or not tensors.has_tensor("self_attn.sinks")
        names = {part: f"attn.{part}" if is_published else f"self_attn.{other}" for part, other in _NAMES.items()}
        if not tensors.has_tensor(names["kv_norm.weight"]) and tensors.has_tensor(_MISNAMED_NORM):
            names["kv_norm.weight"] = _MISNAMED_NORM
        width, narrowed = tensors.width, self.output_groups * self.output_rank
        modules = zip(self.compressors, ("compressor", "indexer.compressor"), strict=False)
        indexer_modules = names["indexer.wq_b"], names["indexer.weights_proj"]
        return CompressedWeights(
            spec=self,
            query_down=tensors.projection({names["wq_a"]: self.query_rank}, width),
            query_norm=tensors.tensor(names["q_norm.weight"], self.query_rank),
            queries=tensors.projection({names["wq_b"]: self.query_elements}, self.query_rank),
            entries=tensors.projection({names["wkv"]: self.head_dim}, width),
            entry_norm=tensors.tensor(names["kv_norm.weight"], self.head_dim),
            sinks=tensors.tensor(names["attn_sink"], self.query_heads),
            compressors=tuple(own.locate(tensors, names[part], is_published) for own, part in modules),
            indexer=self.indexer.locate(tensors, *indexer_modules, self.query_rank) if self.indexer else None,
            grouped_output=tensors.projection({names["wo_a"]: narrowed}, self.query_elements // self.output_groups),
            output=tensors.projection({names["wo_b"]: width}, narrowed),
        )


class CompressedWeights(NamedTuple):
    """Where a compressed attention's weights lie."""

    spec: CompressedAttention
    query_down: Projection
    query_norm: Extent
    queries: Projection
    entries: Projection
    entry_norm: Extent
    sinks: Extent
    compressors: tuple[CompressorWeights, ...]
    indexer: IndexerWeights | None
    grouped_output: Projection
    output: Projection

    def memory_bytes(self, element_bytes: int) -> int:
        parts = self.query_down, self.queries, self.entries, *self.compressors, self.indexer
        return sum(part.memory_bytes(element_bytes) for part in (*parts, self.grouped_output, self.output) if part)

    def load(self, loader: Loader) -> _CompressedMixer:
        return _CompressedMixer(self, loader)


class _CompressedMixer:
    def __init__(self, weights: CompressedWeights, loader: Loader) -> None:
        from moesaic.workers.kernels.sparse.reference import SparseOperations

        self._kernels = loader.kernels
        self._sparse = loader.kernels.extension(SparseOperations)
        self._spec = spec = weights.spec

        def rule(dim: int, eps: float) -> HeadRule:
            return HeadRule(dim, loader.rotations(spec.rope), dim - spec.rope.dim, interleaved=True, eps=eps)

        self._query_rule = rule(spec.head_dim, spec.eps)
        self._entry_rule = self._query_rule._replace(weight=loader.vector(weights.entry_norm))
        self._result_rule = rule(spec.head_dim, 0.0)._replace(backwards=True)
        self._query_down = loader.matrix(weights.query_down)
        self._query_norm = loader.vector(weights.query_norm)
        self._queries = loader.matrix(weights.queries)
        self._entries = loader.matrix(weights.entries)
        self._sinks = loader.vector(weights.sinks)
        self._compressors = [LoadedCompressor(own, rule(own.spec.dim, spec.eps), loader) for own in weights.compressors]
        self._indexer = None
        if weights.indexer and spec.indexer:
            self._indexer = LoadedIndexer(weights.indexer, rule(spec.indexer.dim, 0.0), loader)
        self._grouped_output = loader.matrix(weights.grouped_output, spec.output_groups)
        self.output = loader.matrix(weights.output)

    def mix(self, rows: Tensor, caches: Sequence[Cache]) -> Tensor:
        kernels, sparse, spec = self._kernels, self._sparse, self._spec
        near = Entries(*caches[0], window=spec.window)
        positions = near.paging.positions
        sparse.store_entries(kernels.linear(rows, self._entries), self._entry_rule, near)
        narrow = kernels.linear(rows, self._query_down)
        source = kernels.add_norm(narrow, narrow, 0.0, self._query_norm, spec.eps)
        far = self._compressors[0].extend(rows, caches[1:3]) if self._compressors else None
        selection = None
        if self._indexer:
            selection = self._indexer.select(rows, source, self._compressors[1].extend(rows, caches[3:]))
        queries = sparse.rotate_heads(kernels.linear(source, self._queries), self._query_rule, positions)
        queries = queries.view(len(rows), spec.query_heads, spec.head_dim)
        attended = sparse.attend(queries, None, spec.head_dim**-0.5, near, far, selection, self._sinks)
        return kernels.linear(sparse.rotate_heads(attended, self._result_rule, positions), self._grouped_output, True)
