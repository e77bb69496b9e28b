"""A worker's use of a cache: which one it is, reading from it, and filling it in the background."""

import hashlib
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

import torch
from torch import Tensor

from moesaic.workers.exchange.protocol.native import IS_BUILT, native
from moesaic.workers.experts.disk_cache.direct_load import DirectLoad
from moesaic.workers.experts.disk_cache.files import PackedFiles, file_bytes
from moesaic.workers.experts.disk_cache.folder import CacheFolder
from moesaic.workers.experts.disk_cache.places import open_place
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.models.checkpoint.read_bytes import SECTOR_BYTES, buffer_bytes
from moesaic.workers.models.checkpoint.read_tensors import new_read_buffer, read_expert
from moesaic.workers.models.model import Model

logger = logging.getLogger(__name__)

SUBFOLDER = "packed-experts"
# Enough to keep a disk busy. With more, a wrong prefetch would start before it could be cancelled, and some disks would
# finish no read until they had finished all.
_IN_FLIGHT_BYTES = 4 << 20
_MAX_IN_FLIGHT = 8
_BufferOfSize = Callable[[int], memoryview]


def _file_name(key: tuple[int, int]) -> str:
    return f"{key[0]}.{key[1]}"


def _layout(model: Model, kernels: Kernels) -> bytes:
    """A digest of one packed expert of each format, so that a new layout always gets a new folder."""
    layers = model.weights.moe_layers
    forms = [layer.expert_format for layer in layers]
    layout = hashlib.sha256(repr(forms).encode())
    for form, layer in dict(zip(forms, layers, strict=True)).items():
        blob = torch.zeros(kernels.expert_bytes(form), dtype=torch.uint8)
        kernels.pack_expert(form, read_expert(layer.experts[0], kernels.dtype), blob)
        layout.update(blob.numpy().data)
    return layout.digest()


def open_disk_cache(model: Model, kernels: Kernels, setting: str) -> "DiskCache | None":
    """Open the cache of packed experts, or return None if `open_place` finds no folder for it."""
    folder = open_place(model, kernels, setting, SUBFOLDER, "Experts", _layout(model, kernels))
    return DiskCache(model, kernels, folder) if folder else None


class DiskCache:
    """The packed experts of one checkpoint, by layer and expert. A node's workers share the files.

    One thread of its own writes them. Nothing waits for it: until an expert is there, the checkpoint serves.
    """

    def __init__(self, model: Model, kernels: Kernels, folder: CacheFolder) -> None:
        self._layers = model.weights.moe_layers
        self._kernels = kernels
        self._folder = folder
        self._files = PackedFiles(folder)
        largest_bytes = max(kernels.expert_bytes(layer.expert_format) for layer in self._layers)
        in_flight = min(max(_IN_FLIGHT_BYTES // largest_bytes, 1), _MAX_IN_FLIGHT)
        self._readers = native.Readers(in_flight) if IS_BUILT else None
        self._writer = ThreadPoolExecutor(1, "pack experts")
        self._lock = threading.Lock()  # which keeps work from going to a writer that was shut down
        self._queued: set[tuple[int, int]] = set()
        self._repairable: set[tuple[int, int]] = set()  # once each, or a failing disk would be written to for ever
        self._has_warned = False
        self._has_stopped = False
        self._is_closed = False

    def start_read(self, key: tuple[int, int], blob: Tensor, retry: Callable[[], Future[int]]) -> DirectLoad | None:
        """Start a read that needs no Python, if the file is trusted and `blob` is a run of whole sectors."""
        name = _file_name(key)
        stamp = self._files.trusted.get(name)
        address = blob.data_ptr()
        if not (self._readers and stamp) or address % SECTOR_BYTES or blob.nbytes % SECTOR_BYTES:
            return None
        read = self._readers.submit(self._folder.descriptor, name, stamp, blob, address, blob.nbytes)
        return DirectLoad(read, blob.nbytes, retry)

    def read(self, key: tuple[int, int], blob: Tensor, buffer: memoryview) -> bool:
        """Returns whether `blob` now holds the expert. Any thread may call this, with a buffer of its own."""
        name = _file_name(key)
        try:
            self._files.read(name, blob, buffer)
            return True
        except FileNotFoundError:
            pass
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("The checkpoint replaces %s: %s", self._folder.path / name, error.strerror)
            self._files.remove(name)
        if key not in self._queued and key in self._repairable:
            self._repairable.discard(key)
            self._queue([key])
        return False

    def fill(self, keys: Sequence[tuple[int, int]]) -> None:
        """Start to write those of these experts that are missing, in that order."""
        self._queue(keys)
        self._repairable.update(keys)

    def close(self) -> None:
        """No call of `read` may be in progress."""
        if self._readers:
            self._readers.stop()
        with self._lock:
            self._has_stopped = True
        self._writer.shutdown(cancel_futures=True)
        if not self._is_closed:
            self._is_closed = True
            self._folder.close()

    def _queue(self, keys: Sequence[tuple[int, int]]) -> None:
        with self._lock:
            if not self._has_stopped and (new := [key for key in keys if key not in self._queued]):
                self._queued.update(new)
                self._writer.submit(self._write_all, new)

    def _write_all(self, keys: list[tuple[int, int]]) -> None:
        buffers = [lru_cache(1)(new_read_buffer) for _ in range(2)]  # they last as long as their sizes stay the same
        try:
            self._folder.remove_unused(keep=1)
            for key in keys:
                if self._has_stopped:
                    return
                self._write(key, *buffers)
                self._queued.discard(key)
        except Exception as error:  # nobody reads the future, so any failure must be logged here
            self._has_stopped = True
            reason = error.strerror if isinstance(error, OSError) else error
            logger.warning("No more packed experts will be written to %s: %s", self._folder.path, reason)

    @torch.inference_mode()
    def _write(self, key: tuple[int, int], stored_buffer: _BufferOfSize, packed_buffer: _BufferOfSize) -> None:
        name = _file_name(key)
        if self._files.has(name):
            return
        weights = self._layers[key[0]].experts[key[1]]
        size_bytes = self._kernels.expert_bytes(weights.format)
        self._folder.make_room(file_bytes(size_bytes))
        with self._files.drafting(name) as draft:
            if draft is not None:
                stored = stored_buffer(buffer_bytes(weights.extents))
                packed = packed_buffer(file_bytes(size_bytes))
                parts = read_expert(weights, self._kernels.dtype, stored, direct=True)
                blob = torch.frombuffer(packed, dtype=torch.uint8, count=size_bytes)
                self._kernels.pack_expert(weights.format, parts, blob)
                self._files.write(name, draft, packed, size_bytes)
