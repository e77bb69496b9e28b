"""The threads that read experts from disk, and copy them from one tier to the next."""

import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from moesaic.workers.experts.disk_cache.cache import DiskCache
from moesaic.workers.experts.disk_cache.direct_load import DirectLoad
from moesaic.workers.experts.store.eviction import ExpertKey
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.streams import SideStream
from moesaic.workers.models.checkpoint.read_bytes import buffer_bytes
from moesaic.workers.models.checkpoint.read_tensors import new_read_buffer, read_expert
from moesaic.workers.models.model import Model

MAX_READERS = 4  # enough to keep a disk busy while some of them repack what they have read
Load = Future[int] | DirectLoad


def reader_bytes(model: Model) -> int:
    """The size of one reader's buffer."""
    sizes = (buffer_bytes(expert.extents) for layer in model.weights.moe_layers for expert in layer.experts)
    return max(sizes, default=0)


def count_readers(host_bytes: int | None, buffer_bytes: int) -> int:
    """There is always one reader. There are more only if their buffers take at most an eighth of the budget."""
    return MAX_READERS if host_bytes is None else min(max(host_bytes // buffer_bytes // 8, 1), MAX_READERS)


class Loader:
    """A pool of threads that load experts. Loads start in the order in which they were submitted, except that those
    which the disk cache can do by itself have a queue of their own.
    """

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        readers: int,
        buffer_bytes: int,
        direct: bool,
        cache: DiskCache | None = None,
    ) -> None:
        """Each reader has a buffer of `buffer_bytes`, for one expert as it is stored."""
        self._layers = model.weights.moe_layers
        self._kernels = kernels
        self._buffer_bytes = buffer_bytes
        self._direct = direct
        self._cache = cache
        self._per_thread = threading.local()
        self._threads = ThreadPoolExecutor(readers, "load experts")
        self._stream = SideStream(kernels.device)

    def submit(self, key: ExpertKey | None, blobs: Sequence[Tensor]) -> Load:
        """Load an expert into a slot of each tier, fastest first. With no `key`, the last slot has it already.

        The result is the number of bytes that were read from where the expert was.
        """
        if blobs[0].is_cuda:
            self._stream.follow_compute()  # the GPU may still be zeroing the slot, or reading the expert that was in it
        in_python = partial(self._threads.submit, self._load, key, blobs)
        if key and self._cache and len(blobs) == 1 and (load := self._cache.start_read(key, blobs[0], in_python)):
            return load
        return in_python()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _load(self, key: ExpertKey | None, blobs: Sequence[Tensor]) -> int:
        read_bytes = blobs[-1].nbytes
        if key:
            if not hasattr(self._per_thread, "buffer"):
                self._per_thread.buffer = new_read_buffer(self._buffer_bytes)
            if not (self._cache and self._cache.read(key, blobs[-1], self._per_thread.buffer)):
                read_bytes = self._read_and_pack(key, blobs[-1])
        for source, target in itertools.pairwise(reversed(blobs)):
            with torch.inference_mode(), self._stream.current():
                target.copy_(source, non_blocking=True)
            self._stream.finish()
        return read_bytes

    @torch.inference_mode()
    def _read_and_pack(self, key: ExpertKey, blob: Tensor) -> int:
        weights = self._layers[key[0]].experts[key[1]]
        parts = read_expert(weights, self._kernels.dtype, self._per_thread.buffer, self._direct)
        with self._stream.current():  # the slot may be on a GPU, whose calls must not queue behind the copy
            self._kernels.pack_expert(weights.format, parts, blob)
        self._stream.finish()
        return sum(extent.nbytes for extent in weights.extents)
