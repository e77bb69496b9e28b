"""The threads that read experts from the checkpoint, and copy them from one tier to the next."""

import itertools
import mmap
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.memory import HUGE_PAGE_BYTES, allocate
from moesaic.workers.kernels.streams import SideStream
from moesaic.workers.models.checkpoint.read_bytes import buffer_bytes
from moesaic.workers.models.checkpoint.read_tensors import read_expert
from moesaic.workers.models.checkpoint.weight_map import ExpertWeights
from moesaic.workers.models.model import Model

MAX_READERS = 4  # enough to keep a disk busy while some of them repack what they have read


def reader_bytes(model: Model) -> int:
    """The size of one reader's buffer."""
    sizes = (buffer_bytes(expert.extents) for layer in model.weights.moe_layers for expert in layer.experts)
    return max(sizes, default=0)


def count_readers(host_bytes: int | None, buffer_bytes: int) -> int:
    """There is always one reader. There are more only if their buffers take at most an eighth of the budget."""
    return MAX_READERS if host_bytes is None else min(max(host_bytes // buffer_bytes // 8, 1), MAX_READERS)


class Loader:
    """A pool of threads that load experts. Loads start in the order in which they were submitted."""

    def __init__(self, kernels: Kernels, readers: int, buffer_bytes: int, direct: bool) -> None:
        """Each reader has a buffer of `buffer_bytes`, for one expert as it is stored."""
        self._kernels = kernels
        self._buffer_bytes = buffer_bytes
        self._direct = direct
        self._per_thread = threading.local()
        self._threads = ThreadPoolExecutor(readers, "load experts")
        self._stream = SideStream(kernels.device)

    def submit(self, weights: ExpertWeights | None, blobs: Sequence[Tensor]) -> Future[None]:
        """Load an expert into a slot of each tier, fastest first. With no `weights`, the last slot has it already."""
        if blobs[0].is_cuda:
            self._stream.follow_compute()  # the GPU may still be zeroing the slot, or reading the expert that was in it
        return self._threads.submit(self._load, weights, blobs)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    @torch.inference_mode()
    def _load(self, weights: ExpertWeights | None, blobs: Sequence[Tensor]) -> None:
        if weights:
            if not hasattr(self._per_thread, "buffer"):
                self._per_thread.buffer = new_read_buffer(self._buffer_bytes)
            parts = read_expert(weights, self._kernels.dtype, self._per_thread.buffer, self._direct)
            with self._stream.current():  # the slot may be on a GPU, whose calls must not queue behind the copy
                self._kernels.pack_expert(weights.format, parts, blobs[-1])
            self._stream.finish()
        for source, target in itertools.pairwise(reversed(blobs)):
            with self._stream.current():
                target.copy_(source, non_blocking=True)
            self._stream.finish()


def new_read_buffer(size_bytes: int) -> memoryview:
    """A buffer for direct reads. With huge pages, a read reaches the disk in a few pieces and not in hundreds."""
    if size_bytes < HUGE_PAGE_BYTES:  # `allocate` would not start it on a page
        return memoryview(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE))
    return allocate((size_bytes,), torch.uint8).numpy().data
