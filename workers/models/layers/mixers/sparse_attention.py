"""DeepSeek's sparse attention (DSA): latent attention over the tokens that an indexer selects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.kernels.sparse.arguments import Entries, HeadRule
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.weight_map import Projection
from moesaic.workers.models.layers.cache_spec import CacheSpec
from moesaic.workers.models.layers.layer import Cache, Costs
from moesaic.workers.models.layers.mixers.indexer import Indexer, IndexerWeights, LoadedIndexer
from moesaic.workers.models.layers.mixers.latent_attention import LatentAttention, LatentMixer, LatentWeights

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.kernels.interface import Kernels
    from moesaic.workers.models.layers.loader import Loader

INDEXER_MODULE = "self_attn.indexer"
_KEY_NORM_EPS = 1e-6
_SELECTION = "the latest layer's selection"  # its key in `Paging.derived`


@dataclass(frozen=True)
class SparseAttention(LatentAttention):
    """A latent attention with an indexer, whose keys are a second cache."""

    indexer: Indexer
    indexer_interleaved: bool  # as `interleaved`, for the first elements of the indexer's heads
    selects: bool  # or else it has no indexer of its own, and uses the selection of the last layer that has

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rope.check_fits(self.indexer.dim)

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache, CacheSpec((self.indexer.dim,))) if self.selects else (self.cache,)

    @property
    def separable_heads(self) -> int:
        return 0  # what grows with the context is the selection, which all heads need

    @property
    def token_bytes(self) -> int:
        return super().token_bytes + self.indexer.token_bytes

    def matrix_elements(self, width: int) -> int:
        indexing = self.indexer.matrix_elements(width, self.query_rank) + self.indexer.dim * width
        return super().matrix_elements(width) + (indexing if self.selects else 0)

    def costs(self, context: float, element_bytes: int) -> Costs:
        attending = super().costs(min(context, self.indexer.top_k), element_bytes)
        scoring = self.indexer.costs(context if self.selects else 0, element_bytes)
        return Costs(attending.cache_bytes + scoring.cache_bytes, attending.flops + scoring.flops)

    def block_shapes(self, kernels: Kernels) -> list[tuple[int, ...]]:
        return [(BLOCK_TOKENS, own.elements) for own in self.caches]

    def locate(self, tensors: LayerTensors) -> SparseWeights:
        module, dim = INDEXER_MODULE, self.indexer.dim
        selecting = None
        if self.selects:
            selecting = _Selecting(
                indexer=self.indexer.locate(tensors, f"{module}.wq_b", f"{module}.weights_proj", self.query_rank),
                keys=tensors.projection({f"{module}.wk": dim}, tensors.width),
                norm_weight=tensors.tensor(f"{module}.k_norm.weight", dim),
                norm_bias=tensors.tensor(f"{module}.k_norm.bias", dim),
            )
        return SparseWeights(**vars(super().locate(tensors)), selecting=selecting)


class _Selecting(NamedTuple):
    indexer: IndexerWeights
    keys: Projection
    norm_weight: Extent
    norm_bias: Extent


@dataclass(frozen=True)
class SparseWeights(LatentWeights):
    """Where a sparse attention's weights lie."""

    spec: SparseAttention
    selecting: _Selecting | None

    def memory_bytes(self, element_bytes: int) -> int:
        parts = (self.selecting.indexer, self.selecting.keys) if self.selecting else ()
        return super().memory_bytes(element_bytes) + sum(own.memory_bytes(element_bytes) for own in parts)

    def load(self, loader: Loader) -> _SparseMixer:
        return _SparseMixer(self, loader)


class _SparseMixer(LatentMixer):
    def __init__(self, weights: SparseWeights, loader: Loader) -> None:
        from moesaic.workers.kernels.sparse.reference import SparseOperations

        super().__init__(weights, loader)
        self._sparse = loader.kernels.extension(SparseOperations)
        self._indexer = None
        if own := weights.selecting:
            rule = HeadRule(weights.spec.indexer.dim, self._rotations, 0, weights.spec.indexer_interleaved)
            self._indexer = LoadedIndexer(own.indexer, rule, loader)
            self._index_keys = loader.matrix(own.keys)
            weight, bias = loader.vector(own.norm_weight), loader.vector(own.norm_bias)
            self._key_rule = rule._replace(eps=_KEY_NORM_EPS, weight=weight, bias=bias)

    def _attend(
        self, absorbed: Tensor, rotated: Tensor, rows: Tensor, query_source: Tensor, caches: Sequence[Cache]
    ) -> Tensor:
        latents = Entries(*caches[0])
        derived = latents.paging.derived
        if self._indexer:
            keys = Entries(*caches[1])
            self._sparse.store_entries(self._kernels.linear(rows, self._index_keys), self._key_rule, keys)
            derived[_SELECTION] = self._indexer.select(rows, query_source, keys)
        return self._sparse.attend(absorbed, rotated, self._spec.scale, None, latents, derived[_SELECTION])
