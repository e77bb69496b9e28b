"""A model's memory parts. Each starts a lookup in memory tables at one point of a pass, and uses it at a later one.

A memory part belongs to no layer, so its own matrices stay in memory even where the layers' stream.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.layers.cache_spec import CacheSpec
from moesaic.workers.models.services.pauses import Pause
from moesaic.workers.models.services.tables_interface import TableSpec, TableWeights

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.models.layers.layer import TokenMixer
    from moesaic.workers.models.layers.loader import Loader


class Stage(enum.IntEnum):
    """The places in a layer, in order. The last two exist only in a layer with a feed-forward part."""

    BEFORE_LAYER = enum.auto()
    BEFORE_FEED_FORWARD = enum.auto()
    AFTER_FEED_FORWARD = enum.auto()


class Point(NamedTuple):
    """A place in a pass."""

    layer: int
    stage: Stage


class Here(NamedTuple):
    """What a pass has at a point. It still has all the tokens of its batch."""

    token_ids: Tensor
    mix: Callable[[int, TokenMixer, Tensor], Tensor]  # runs a mixer on some rows, with one of the part's own `caches`
    stream: Any  # the residual rule's `Stream`
    rows: Tensor | None = None  # before and after a feed-forward part: the input of its dense matrices
    results: list[Tensor] | None = None  # after one: what will be added to the stream, to which a part may append


class Memory(Protocol):
    """A loaded memory part. It keeps nothing about a pass, since several passes take turns."""

    def start(self, here: Here) -> Generator[Pause, None, Any]:
        """Find the addresses and start a `Lookup`. Whatever it returns is given to `use`."""

    def use(self, started: Any, here: Here) -> Generator[Pause, None, None]:
        """Wait for the rows, and add what it makes of them to the stream or the results."""


class MemoryWeights(Protocol):
    """Where a memory part's weights lie in a checkpoint."""

    @property
    def tables(self) -> tuple[TableWeights, ...]: ...

    def memory_bytes(self, element_bytes: int) -> int:
        """The memory of its matrices, without the tables."""

    def load(self, loader: Loader) -> Memory:
        """`Loader.table` gives it its tables."""


class MemorySpec(Protocol):
    """A memory part, as config.json describes it."""

    @property
    def start(self) -> Point: ...

    @property
    def use(self) -> Point:
        """Not before `start`."""

    @property
    def tables(self) -> tuple[TableSpec, ...]:
        """Its tables, each of which gets one lookup for each token."""

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """What it keeps of earlier tokens. In each pass, it must use each once, through `Here.mix`."""

    @property
    def token_bytes(self) -> int:
        """Roughly the memory of its results that exist at once for each token of a step, without the tables' rows."""

    def matrix_elements(self, width: int) -> int:
        """The weights that every token is multiplied with, so not the tables."""

    def locate(self, tensors: LayerTensors) -> MemoryWeights:
        """`tensors` are those beside the layers, so a layer's begin with `layers.N.`."""


class Memories:
    """All of a model's loaded memory parts, by the points at which they run."""

    def __init__(self, specs: Sequence[MemorySpec], loaded: Sequence[Memory]) -> None:
        self._loaded = loaded
        self._first_caches = list(accumulate((len(spec.caches) for spec in specs), initial=0))
        self._starting: defaultdict[Point, list[int]] = defaultdict(list)
        self._using: defaultdict[Point, list[int]] = defaultdict(list)
        for index, spec in enumerate(specs):
            self._starting[spec.start].append(index)
            self._using[spec.use].append(index)

    def run_after(self, point: Point) -> bool:
        return any(own > point for own in self._using)

    def visit(self, started: dict[int, Any], point: Point, here: Here) -> Generator[Pause, None, None]:
        """Run the parts of that point, starts first. `started` belongs to the pass, and is empty at its beginning.

        `here.mix` numbers the caches of all parts together.
        """
        for index in self._starting.get(point, ()):
            started[index] = yield from self._loaded[index].start(self._for_part(index, here))
        for index in self._using.get(point, ()):
            yield from self._loaded[index].use(started.pop(index), self._for_part(index, here))

    def _for_part(self, index: int, here: Here) -> Here:
        first = self._first_caches[index]
        return here._replace(mix=lambda cache, mixer, rows: here.mix(first + cache, mixer, rows))
