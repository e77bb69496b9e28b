"""The rate at which a disk serves a checkpoint's experts, with nothing else to do."""

import os
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from moesaic.workers.models.checkpoint.read_bytes import buffer_bytes, read_extents
from moesaic.workers.models.checkpoint.read_tensors import new_read_buffer
from moesaic.workers.models.model import Model

_DEPTHS = (1, 2, 4, 8)
_READS = 384


def packed_files(folder: Path) -> list[Path]:
    """The finished files under the folder that `experts.disk_cache` names."""
    return [path for path in folder.glob("packed-experts/*/*") if path.suffix != ".draft"]


def read_bytes_per_s(model: Model, packed: Path | None = None) -> float:
    """Direct reads of random experts, which must all have one size, into huge pages.

    It is the best of 1, 2, 4 and 8 at a time, from the checkpoint or from the `packed` experts.
    """
    experts = [expert.extents for layer in model.weights.moe_layers for expert in layer.experts]
    buffers = [new_read_buffer(max(map(buffer_bytes, experts))) for _ in range(max(_DEPTHS))]
    sources: list[list[Callable[[memoryview], object]]] = [[partial(read_extents, own, direct=True) for own in experts]]
    if packed:
        sources.append([partial(_read_file, path) for path in packed_files(packed)])
    least_s = min(_seconds(reads, buffers[:depth]) for reads in sources for depth in _DEPTHS)
    return _READS * sum(extent.nbytes for extent in experts[0]) / least_s


def _read_file(path: Path, buffer: memoryview) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        os.preadv(descriptor, [buffer[: os.fstat(descriptor).st_size]], 0)
    finally:
        os.close(descriptor)


def _seconds(reads: Sequence[Callable[[memoryview], object]], buffers: Sequence[memoryview]) -> float:
    """With a thread for each buffer."""
    order = iter(random.sample(reads, _READS))

    def keep_reading(buffer: memoryview) -> None:
        for read in order:
            read(buffer)

    started_s = time.perf_counter()
    with ThreadPoolExecutor(len(buffers)) as threads:
        list(threads.map(keep_reading, buffers))
    return time.perf_counter() - started_s
