"""DeepSeek's lightning indexer, which selects the entries that a token attends to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.weight_map import Projection
from moesaic.workers.models.layers.layer import Costs

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.kernels.sparse.arguments import Entries, HeadRule
    from moesaic.workers.models.layers.loader import Loader

MOST_SELECTED = 8192  # a GPU's program holds twice as many scores


def check_head_dim(key: str, dim: int) -> None:
    """Refuse a width of head that the sparse kernels do not take."""
    if dim % 16 or dim > 512:
        raise CheckpointError(f"{key} in config.json is {dim}, but only multiples of 16 up to 512 are supported")


@dataclass(frozen=True)
class Indexer:
    """A few heads that score a small key of every earlier entry. Their mixer makes and caches those keys."""

    heads: int
    dim: int
    top_k: int

    def __post_init__(self) -> None:
        check_head_dim("index_head_dim", self.dim)
        if self.top_k > MOST_SELECTED:
            raise CheckpointError(
                f"index_topk in config.json is {self.top_k}, but at most {MOST_SELECTED} is supported"
            )

    @property
    def token_bytes(self) -> int:
        """Its queries as floats and as rows, and its selection with the candidates for it."""
        return 6 * self.heads * self.dim + 12 * self.top_k

    def matrix_elements(self, width: int, query_rank: int) -> int:
        return self.heads * (self.dim * query_rank + width)

    def costs(self, entries: float, element_bytes: int) -> Costs:
        scored = entries if entries > self.top_k else 0
        return Costs(scored * self.dim * element_bytes, scored * 2 * self.heads * self.dim)

    def locate(self, tensors: LayerTensors, queries: str, head_weights: str, query_rank: int) -> IndexerWeights:
        return IndexerWeights(
            top_k=self.top_k,
            queries=tensors.projection({queries: self.heads * self.dim}, query_rank),
            head_weights=tensors.projection({head_weights: self.heads}, tensors.width),
        )


class IndexerWeights(NamedTuple):
    """Where the weights of an indexer's queries lie."""

    top_k: int
    queries: Projection
    head_weights: Projection

    def memory_bytes(self, element_bytes: int) -> int:
        return self.queries.memory_bytes(element_bytes) + self.head_weights.memory_bytes(element_bytes)


class LoadedIndexer:
    """An indexer on a kernel set. It leaves out the constant factors of a score, which change no selection.

    DeepSeek's own code also applies a Hadamard transform to queries and keys, and rounds them to FP8 or FP4. The
    transform changes no score by itself, so both are left out too, as in transformers.
    """

    def __init__(self, weights: IndexerWeights, rule: HeadRule, loader: Loader) -> None:
        """`rule` is that of the queries."""
        from moesaic.workers.kernels.sparse.reference import SparseOperations

        self._kernels = loader.kernels
        self._sparse = loader.kernels.extension(SparseOperations)
        self._rule = rule
        self._top_k = weights.top_k
        self._queries = loader.matrix(weights.queries)
        self._head_weights = loader.matrix(weights.head_weights)

    def select(self, rows: Tensor, query_source: Tensor, keys: Entries) -> Tensor:
        """As `SparseOperations.select`. `keys` must already have the step's own."""
        queries = self._kernels.linear(query_source, self._queries)
        queries = self._sparse.rotate_heads(queries, self._rule, keys.paging.positions)
        return self._sparse.select(queries, self._kernels.linear(rows, self._head_weights), keys, self._top_k)
