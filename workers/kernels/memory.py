"""Host memory for weights and caches."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2 << 20


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A zeroed tensor. A large one takes memory only as it is touched, and in huge pages, which stream faster."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    if size < _HUGE_PAGE_BYTES:
        return torch.zeros(shape, dtype=dtype)
    memory = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # not every kernel has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    raw = torch.frombuffer(memory, dtype=torch.uint8)
    start = -raw.data_ptr() % _HUGE_PAGE_BYTES
    return raw[start : start + size].view(dtype).view(shape)
