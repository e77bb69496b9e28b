"""DeepSeek-V4's compressor, which makes one cached entry of every few tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from moesaic.workers.kernels.sparse.arguments import Entries, HeadRule
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.weight_map import Projection
from moesaic.workers.models.layers.cache_spec import CacheSpec
from moesaic.workers.models.layers.layer import Cache, Costs

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.models.layers.loader import Loader

# Of its values, gates, biases and norm: as published, and in transformers.
_PUBLISHED_NAMES = "wkv", "wgate", "ape", "norm"
_CONVERTED_NAMES = "kv_proj", "gate_proj", "position_bias", "kv_norm"


@dataclass(frozen=True)
class Compressor:
    """An entry is a gated mean of projections of its tokens, normalized and rotated.

    Those projections wait in a short window of the cache, and not in a state that is updated in place. So a step can
    be run again, and a cached prefix can end in the middle of a group.
    """

    dim: int
    ratio: int  # the tokens of one group
    groups: int  # that an entry draws on: its own, and any before that

    @property
    def projected(self) -> int:
        """The values and gates of one token."""
        return 2 * self.groups * self.dim

    @property
    def caches(self) -> tuple[CacheSpec, CacheSpec]:
        pending = CacheSpec((self.projected,), window=self.groups * self.ratio, is_float32=True)
        return CacheSpec((self.dim,), tokens_per_entry=self.ratio), pending

    @property
    def costs(self) -> Costs:
        """Each projection is written once and read once."""
        return Costs(2 * 4 * self.projected, 2 * self.projected)

    def locate(self, tensors: LayerTensors, module: str, is_published: bool) -> CompressorWeights:
        names = _PUBLISHED_NAMES if is_published else _CONVERTED_NAMES
        values, gates, biases, norm = (f"{module}.{name}" for name in names)
        return CompressorWeights(
            spec=self,
            projection=tensors.projection(dict.fromkeys((values, gates), self.groups * self.dim), tensors.width),
            biases=tensors.tensor(biases, self.ratio, self.groups * self.dim),
            norm=tensors.tensor(f"{norm}.weight", self.dim),
        )


class CompressorWeights(NamedTuple):
    """Where a compressor's weights lie."""

    spec: Compressor
    projection: Projection
    biases: Extent  # of the gates, by a token's place in its group
    norm: Extent

    def memory_bytes(self, element_bytes: int) -> int:
        return self.projection.memory_bytes(element_bytes)


class LoadedCompressor:
    """A compressor on a kernel set."""

    def __init__(self, weights: CompressorWeights, rule: HeadRule, loader: Loader) -> None:
        """`rule` is that of the entries, but for the weight of their norm."""
        from moesaic.workers.kernels.sparse.reference import SparseOperations

        self._kernels = loader.kernels
        self._sparse = loader.kernels.extension(SparseOperations)
        self._ratio = weights.spec.ratio
        self._projection = loader.matrix(weights.projection)
        self._biases = loader.vector(weights.biases).view(self._ratio, -1, rule.dim)
        self._rule = rule._replace(weight=loader.vector(weights.norm))

    def extend(self, rows: Tensor, caches: Sequence[Cache]) -> Entries:
        """Add the entries that end with any of these tokens, and return all."""
        compressed, pending = caches
        entries = Entries(*compressed, self._ratio)
        pooled = self._sparse.pool(self._kernels.linear(rows, self._projection), self._biases, Entries(*pending))
        self._sparse.store_entries(pooled, self._rule, entries)
        return entries
