"""The copies of packed layers from which slots are filled: in host memory for a GPU, or in files."""

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
import xxhash
from torch import Tensor

from moesaic.protos.process.logs import log_warning
from moesaic.protos.process.silence import note_progress
from moesaic.workers.experts.disk_cache.files import PackedFiles, file_bytes
from moesaic.workers.experts.disk_cache.folder import CacheFolder
from moesaic.workers.kernels.memory import CPU, allocate, pin
from moesaic.workers.kernels.streams import SideStream
from moesaic.workers.models.checkpoint.read_bytes import SECTOR_BYTES
from moesaic.workers.models.checkpoint.read_tensors import new_read_buffer

logger = logging.getLogger(__name__)

# A layer is read in pieces, and few at a time, so that a missing expert's read never waits behind a whole layer.
PIECE_BYTES = 4 << 20
_READERS = 2
Piece = Callable[[], None]  # fills a part of a slot, or raises an `OSError`


class Copies:
    """Saves packed layers, and has threads that bring them back. Only the thread that computes may call it."""

    def __init__(self, device: torch.device, folder: CacheFolder | None) -> None:
        self._device = device
        self._files = PackedFiles(folder) if folder else None
        self._may_write = True
        self._stream = SideStream(device, exclusive=True)
        self._threads = ThreadPoolExecutor(_READERS, "load dense weights")
        self._per_thread = threading.local()
        if folder:
            with contextlib.suppress(OSError):
                folder.remove_unused(keep=1)

    def save_in_dram(self, packed: Tensor) -> list[Piece]:
        return [partial(self._upload, packed, self._pinned(len(packed)).copy_(packed))]

    def save_on_disk(self, packed: Tensor) -> list[Piece]:
        """Save a packed layer in files, and return the pieces that read it back, or none if it cannot be written.

        A file is named after its contents, so it can never be stale.
        """
        if not self._files:
            return []
        pieces: list[Piece] = []
        for start in range(0, len(packed), PIECE_BYTES):
            target = packed[start : start + PIECE_BYTES]
            content = target.cpu().numpy().data
            name = xxhash.xxh3_128_hexdigest(content)
            if not (self._files.has(name) or self._write(self._files, name, content)):
                return []
            pieces.append(partial(self._read, self._files, name, target))
            note_progress()
        return pieces

    def start(self, pieces: list[Piece]) -> list[Future[None]]:
        self._stream.follow_compute()  # a GPU may still be computing with what the slot holds now
        return [self._threads.submit(piece) for piece in pieces]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        if self._files:
            self._files.folder.close()
            self._files = None

    def _pinned(self, size_bytes: int) -> Tensor:
        memory = allocate((size_bytes,), torch.uint8)
        return pin(memory) if self._device.type == "cuda" else memory

    def _write(self, files: PackedFiles, name: str, content: memoryview) -> bool:
        if not self._may_write:
            return False
        try:
            files.folder.make_room(file_bytes(len(content)))
            with files.drafting(name) as draft:
                if draft is not None:
                    buffer = new_read_buffer(file_bytes(len(content)))
                    buffer[: len(content)] = content
                    files.write(name, draft, buffer, len(content))
        except OSError as error:
            self._may_write = False
            reason = f"cannot write to {files.folder.path}: {error.strerror}"
            log_warning(logger, "dense layers will be repacked in every step, which is slow", reason=reason)
        return self._may_write

    def _read(self, files: PackedFiles, name: str, target: Tensor) -> None:
        own = self._per_thread
        if not hasattr(own, "buffer"):
            own.buffer = new_read_buffer(16 * SECTOR_BYTES)
            own.staging = self._pinned(PIECE_BYTES) if self._device != CPU else None
        place = target if own.staging is None else own.staging[: len(target)]
        try:
            files.read(name, place, own.buffer)
        except OSError:
            files.remove(name)
            raise
        if place is not target:
            self._upload(target, place)

    def _upload(self, target: Tensor, source: Tensor) -> None:
        with torch.inference_mode(), self._stream.current():
            target.copy_(source, non_blocking=True)
        self._stream.finish()
