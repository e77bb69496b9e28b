"""All of a layer's packed matrices, one after the other in a slot."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moesaic.workers.kernels.interface import ExpertTable, Matrix
from moesaic.workers.models.checkpoint.read_bytes import SECTOR_BYTES
from moesaic.workers.models.layers.loader import Packed

_ALIGNMENT = 256  # as a GPU's own allocations have it
_FIELDS = {Matrix: "data", ExpertTable: "blobs"}  # that hold the weights


def _memory_of(packed: Matrix | ExpertTable) -> Tensor:
    memory: Tensor = getattr(packed, _FIELDS[type(packed)])
    return memory


class PackedLayer:
    """Moves a layer's matrices into a slot as they are loaded. They keep those addresses, so recorded steps stay valid
    while other layers come and go. Without a slot, it only adds up their sizes.
    """

    def __init__(self, slot: Tensor | None = None) -> None:
        self._slot = slot
        self._end = 0
        self._parts: list[tuple[Tensor, Callable[[], Matrix | ExpertTable]]] = []

    @property
    def size_bytes(self) -> int:
        """The size of its matrices, rounded up to whole sectors."""
        return self._end + -self._end % SECTOR_BYTES

    @property
    def memory(self) -> Tensor:
        assert self._slot is not None
        return self._slot[: self.size_bytes]

    def keep(self, pack: Callable[[], Packed]) -> Packed:
        """As `Loader.keep`."""
        packed = pack()
        data = _memory_of(packed)
        start = self._end + -self._end % _ALIGNMENT
        self._end = start + data.nbytes
        if self._slot is None:
            return packed
        place = self._slot[start : self._end].view(data.dtype).view(data.shape).copy_(data)
        self._parts.append((place, pack))
        moved: dict[str, Any] = {_FIELDS[type(packed)]: place}
        return replace(packed, **moved)

    @torch.inference_mode()
    def repack(self) -> None:
        """Fill the slot from the checkpoint again. Only the thread that computes may call this."""
        self.memory.zero_()
        for place, pack in self._parts:
            place.copy_(_memory_of(pack()))
