"""The slots through which layers stream. Layers run in a known order, so each is loaded while earlier ones compute."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch

from moesaic.protos.admin_pb2 import DenseStatus
from moesaic.protos.process.logs import log_warning
from moesaic.workers.dense.copies import Copies, Piece
from moesaic.workers.dense.packed_layer import PackedLayer
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.models.layers.loader import Loader
from moesaic.workers.residency import RING_SLOTS

logger = logging.getLogger(__name__)

_MOST_REPAIRS = 3  # of one layer's files, or a failing disk would be written to for ever


@dataclass(eq=False)
class _Layer:
    """A layer that streams."""

    slot: "_Slot"
    packed: PackedLayer
    pieces: list[Piece]  # none if it has no copy
    repairs: int = 0


@dataclass(eq=False)
class _Slot:
    """Room for one layer."""

    memory: torch.Tensor
    layer: _Layer | None = None  # that it holds, or is being filled with
    loads: list[Future[None]] = field(default_factory=list)
    is_whole: bool = False


class Ring:
    """A `StreamedLayers`. The layers take the slots in turn, so each always has the same one."""

    def __init__(self, kernels: Kernels, sizes: Mapping[int, int], copies: Copies, dram_bytes: int) -> None:
        """`sizes` are those of the packed layers that stream. Their copies go to host memory up to `dram_bytes`."""
        slots = min(RING_SLOTS, len(sizes))
        self.status = DenseStatus(streamed_layers=len(sizes), streamed_bytes=sum(sizes.values()))
        self._kernels = kernels
        self._copies = copies
        self._dram_bytes = dram_bytes
        self._slots = [_Slot(allocate((max(sizes.values()),), torch.uint8, kernels.device)) for _ in range(slots)]
        self._place_of = {layer: place for place, layer in enumerate(sorted(sizes))}
        self._layers: list[_Layer] = []

    def __contains__(self, layer: int) -> bool:
        return layer in self._place_of

    @contextlib.contextmanager
    def loading(self, layer: int, loader: Loader) -> Iterator[Loader]:
        slot = self._slots[self._place_of[layer] % len(self._slots)]
        slot.memory.zero_()  # so that the gaps, and with them the files' names, are always the same
        packed = PackedLayer(slot.memory)
        yield loader.keeping(packed.keep)
        if self.status.dram_bytes + packed.size_bytes <= self._dram_bytes:
            self.status.dram_bytes += packed.size_bytes
            pieces = self._copies.save_in_dram(packed.memory)
        else:
            pieces = self._copies.save_on_disk(packed.memory)
        slot.layer = _Layer(slot, packed, pieces)
        slot.is_whole = True
        self._layers.append(slot.layer)

    def enter(self, layer: int, keeps_previous: bool) -> None:
        place = self._place_of[layer]
        taken = {self._layers[place - 1].slot} if keeps_previous and layer - 1 in self else set()
        for ahead in range(len(self._slots)):  # past the last layer come the next step's first ones
            wanted = self._layers[(place + ahead) % len(self._layers)]
            if wanted.slot in taken:
                break
            taken.add(wanted.slot)
            self._start(wanted)
        self._finish(self._layers[place])

    def close(self) -> None:
        self._copies.close()

    def _start(self, layer: _Layer) -> None:
        slot = layer.slot
        if slot.layer is layer:
            return
        for running in [load for load in slot.loads if not load.cancel()]:  # for a step that was given up
            running.exception()
        slot.layer = layer
        slot.is_whole = False
        slot.loads = self._copies.start(layer.pieces)

    def _finish(self, layer: _Layer) -> None:
        slot = layer.slot
        if slot.is_whole:
            return
        started_s = time.perf_counter()
        if not all(load.done() for load in slot.loads):
            self._kernels.rest()
        errors = [error for load in slot.loads if (error := load.exception())]
        if errors or not slot.loads:
            self._repack(layer, errors)
        slot.is_whole = True
        self.status.read_bytes += layer.packed.size_bytes
        self.status.stall_s += time.perf_counter() - started_s

    def _repack(self, layer: _Layer, errors: list[BaseException]) -> None:
        if unexpected := next((error for error in errors if not isinstance(error, OSError)), None):
            raise unexpected
        layer.packed.repack()
        self.status.repacked_layers += 1
        if errors:
            log_warning(logger, "the checkpoint replaces a packed dense layer", reason=str(errors[0]))
            layer.repairs += 1
            layer.pieces = self._copies.save_on_disk(layer.packed.memory) if layer.repairs <= _MOST_REPAIRS else []
