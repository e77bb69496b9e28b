"""An UltraMem layer: it scores a grid of cells, looks up the values of the best few, and adds their weighted sum to the
residual stream. docs/ultramem.md has the equations.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.stored_formats import row_range
from moesaic.workers.models.checkpoint.weight_map import Projection
from moesaic.workers.models.layers.memory import Here, Point, Stage
from moesaic.workers.models.services.pauses import Pause
from moesaic.workers.models.services.tables_interface import Lookup, TableSpec, TableWeights

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.kernels.interface import Matrix
    from moesaic.workers.kernels.retrieval.reference import Grid, Retrieved
    from moesaic.workers.models.layers.loader import Loader

HEADS_SHARING_QUERY = 2


class Search(NamedTuple):
    """The sizes of a layer's retrieval."""

    heads: int
    lines: int  # on each side of the grid
    kept: int  # by each head: lines on each side, and then cells
    key_dim: int
    rank: int
    slices: int  # of a value, each with a core of its own
    stored_queries: int  # for each side. Those that no head uses are not loaded.
    eps: float

    @property
    def queries(self) -> int:
        """The queries in use for each side of the grid."""
        return -(-self.heads // HEADS_SHARING_QUERY)

    @property
    def keys(self) -> int:
        return self.heads * 2 * self.rank * self.lines


@dataclass(frozen=True)
class UltraMem:
    """A memory part of either version. A table's name is that of its tensor."""

    module: str
    first_layer: int  # it reads the input of this layer's feed-forward part
    last_layer: int  # and its result joins that of this one's
    search: Search
    values: TableSpec
    window_rows: int  # the rows that its cells name, from `first_row` on, wrapping around
    first_row: int = 0
    groups: int = 1  # of cells, if each group has its own part of the output matrix
    pre_values: TableSpec | None = None  # whose rows' dot products with the projected input scale the scores
    gelu: bool = False  # of those dot products

    @property
    def start(self) -> Point:
        return Point(self.first_layer, Stage.BEFORE_FEED_FORWARD)

    @property
    def use(self) -> Point:
        return Point(self.last_layer, Stage.AFTER_FEED_FORWARD)

    @property
    def tables(self) -> tuple[TableSpec, ...]:
        return (self.values, self.pre_values) if self.pre_values else (self.values,)

    @property
    def caches(self) -> tuple[()]:
        return ()

    @property
    def token_bytes(self) -> int:
        """A score for each key."""
        return 4 * self.search.keys

    def matrix_elements(self, width: int) -> int:
        search = self.search
        probe_width = self.pre_values.width if self.pre_values else 0
        projected = 2 * search.queries * search.key_dim + probe_width + self.groups * self.values.width
        return projected * width + search.keys * search.key_dim

    def locate(self, tensors: LayerTensors) -> UltraMemWeights:
        search, module, width = self.search, self.module, tensors.width
        heads, rank, key_dim = search.heads, search.rank, search.key_dim
        queries = tensors.matrix(f"{module}.query_proj", 2 * search.stored_queries * key_dim, width)
        probe = None
        if self.pre_values:
            probe = tensors.projection({f"{module}.pre_values_proj": self.pre_values.width}, width)
        return UltraMemWeights(
            spec=self,
            queries=Projection((row_range(queries, 0, 2 * search.queries * key_dim),)),
            query_norm=tensors.tensor(f"{module}.query_norm.weight", key_dim),
            keys=tensors.tensor(f"{module}.keys", heads, 2, search.lines, key_dim, rank),
            key_norm=tensors.tensor(f"{module}.keys_norm.weight", key_dim),
            cores=tuple(tensors.tensor(f"{module}.tucker_core.{i}", heads, rank, rank) for i in range(search.slices)),
            directions=tuple(tensors.tensor(f"{module}.tucker_core_{side}", 1, heads, 1, rank) for side in "uv"),
            shuffle=tensors.integers(f"{module}.shuffle_index", search.lines**2),
            probe=probe,
            output=tensors.projection({f"{module}.values_proj": width}, self.groups * self.values.width),
            tables=tuple(TableWeights(own, (tensors.tensor(own.name, own.rows, own.width),)) for own in self.tables),
        )


@dataclass(frozen=True)
class UltraMemWeights:
    """Where an UltraMem layer's weights lie."""

    spec: UltraMem
    queries: Projection
    query_norm: Extent
    keys: Extent
    key_norm: Extent
    cores: tuple[Extent, ...]
    directions: tuple[Extent, ...]  # for rows, and for columns
    shuffle: Extent
    probe: Projection | None
    output: Projection
    tables: tuple[TableWeights, ...]

    def memory_bytes(self, element_bytes: int) -> int:
        """It counts the shuffle too, which can be larger than all the matrices."""
        matrices = sum(own.memory_bytes(element_bytes) for own in (self.queries, self.probe, self.output) if own)
        return matrices + self.keys.elements * element_bytes + 4 * self.shuffle.elements

    def load(self, loader: Loader) -> _LoadedUltraMem:
        return _LoadedUltraMem(self, loader)


def _load_keys(weights: UltraMemWeights, loader: Loader) -> Matrix:
    """The normalized keys, as a matrix for each query and side. Its outputs are the scores that retrieval takes."""
    from moesaic.workers.kernels.reference import on_one_thread

    search = weights.spec.search
    keys = loader.vector(weights.keys).view(search.queries, -1, *weights.keys.shape[1:])
    keys = keys.permute(0, 2, 1, 5, 3, 4).reshape(-1, search.key_dim).double()
    # In float64, so that processors whose sums run in different orders still round to the same keys.
    with on_one_thread():
        keys = keys / (keys.square().mean(1, keepdim=True) + search.eps).sqrt() * loader.vector(weights.key_norm)
    return loader.kernels.pack(keys.to(loader.kernels.dtype).contiguous(), heads=2 * search.queries)


def _load_grid(weights: UltraMemWeights, loader: Loader) -> Grid:
    import torch

    from moesaic.workers.kernels.retrieval.reference import Grid

    spec = weights.spec
    shuffle = loader.integers(weights.shuffle)
    directions = torch.stack([loader.vector(own)[0, :, 0] for own in weights.directions], dim=1)
    if not shuffle.is_meta:
        if not 0 <= shuffle.min() <= shuffle.max() < len(shuffle):
            raise _damaged(weights.shuffle, f"names a cell that is not among the grid's {len(shuffle):,}")
        for extent, own in zip(weights.directions, directions.unbind(1), strict=True):
            if not own.any(1).all():
                raise _damaged(extent, "is zero for a head, but must be the leading singular vector of the cores' sum")
    cores = [loader.vector(own) for own in weights.cores]
    return Grid(
        directions=directions,
        cores=torch.stack([sum(cores[1:], cores[0]), *cores], dim=1),
        shuffle=shuffle.view(spec.search.lines, -1),
        kept=spec.search.kept,
        window_rows=spec.window_rows,
        first_row=spec.first_row,
        table_rows=spec.values.rows,
    )


def _damaged(extent: Extent, fault: str) -> CheckpointError:
    return CheckpointError(f"{extent.name} in {extent.path} {fault}")


class _Started(NamedTuple):
    lookup: Lookup
    cells: Retrieved
    probes: Tensor | None


class _LoadedUltraMem:
    def __init__(self, weights: UltraMemWeights, loader: Loader) -> None:
        from moesaic.workers.kernels.lookups.reference import Lookups
        from moesaic.workers.kernels.retrieval.reference import Retrieval

        self._spec = weights.spec
        self._kernels = loader.kernels
        self._retrieval = loader.kernels.extension(Retrieval)
        self._lookups = loader.kernels.extension(Lookups)
        self._queries = loader.matrix(weights.queries)
        self._query_norm = loader.vector(weights.query_norm)
        self._keys = _load_keys(weights, loader)
        self._grid = _load_grid(weights, loader)
        self._probe = loader.matrix(weights.probe) if weights.probe else None
        self._output = loader.matrix(weights.output)
        self._tables = [loader.table(own) for own in weights.tables]

    def start(self, here: Here) -> Generator[Pause, None, _Started]:
        assert here.rows is not None
        cells = self._retrieve(here.rows)
        lookup = Lookup(*((table, cells.ids) for table in self._tables))
        yield from lookup.start()
        probes = self._kernels.linear(here.rows, self._probe, True) if self._probe else None
        return _Started(lookup, cells, probes)

    def use(self, started: _Started, here: Here) -> Generator[Pause, None, None]:
        assert here.results is not None
        spec, cells = self._spec, started.cells
        found = yield from started.lookup.wait()
        if started.probes is not None:
            self._lookups.scale_by_dots(cells.weights, found[1], started.probes, spec.gelu)
        groups = cells.groups if spec.groups > 1 else None
        sums = self._lookups.weighted_sums(found[0], cells.weights, groups, spec.groups)
        here.results.append(self._kernels.linear(sums, self._output))

    def _retrieve(self, rows: Tensor) -> Retrieved:
        kernels, search = self._kernels, self._spec.search
        queries = kernels.linear(rows, self._queries).view(-1, search.key_dim)
        queries = kernels.add_norm(queries, queries, 0.0, self._query_norm, search.eps)  # only for its norm
        scores = kernels.linear(queries.view(len(rows), -1), self._keys)
        shape = len(rows), search.queries, 2, -1, search.rank, search.lines
        return self._retrieval.retrieve(scores.view(shape), self._grid)
