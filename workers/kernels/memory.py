"""Memory for weights, caches and buffers, on the host or on a GPU."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections import defaultdict
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.protos.errors import ConfigError

CPU = torch.device("cpu")
HUGE_PAGE_BYTES = 2 << 20
_LARGE_RESULT_BYTES = 4 * HUGE_PAGE_BYTES
_MADV_POPULATE_WRITE = 23


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
    """A zeroed tensor. A large one on the host takes memory only as it is touched, in huge pages, which are faster."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    if size < HUGE_PAGE_BYTES or device != CPU:
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, size + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # not every kernel has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    raw = torch.frombuffer(memory, dtype=torch.uint8)
    start = -raw.data_ptr() % HUGE_PAGE_BYTES
    return raw[start : start + size].view(dtype).view(shape)


def populate(tensor: Tensor) -> None:
    """Get the pages of a contiguous host tensor now. Its contents stay, even while another thread writes.

    It does nothing before Linux 5.14.
    """
    start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
    size = tensor.data_ptr() + tensor.nbytes - start
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_POPULATE_WRITE)  # without the GIL


def new_result(*shape: int, dtype: torch.dtype) -> Tensor:
    """Room on the host that a kernel will fill. malloc gets a large one from the system anew each time, in small pages
    whose faults can take as long as the kernel.
    """
    is_large = math.prod(shape) * dtype.itemsize >= _LARGE_RESULT_BYTES
    return allocate(shape, dtype) if is_large else torch.empty(shape, dtype=dtype)


def pin(tensor: Tensor) -> Tensor:
    """Lock a host tensor's pages for a GPU's copies, for as long as it lives.

    torch's own pinned memory rounds a size up to a power of two, which would break a budget.
    """
    runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    if int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
        raise ConfigError(f"cannot pin {tensor.nbytes >> 20:,} MiB of host memory: lower experts.dram")
    weakref.finalize(tensor, runtime.cudaHostUnregister, tensor.data_ptr())
    return tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """The array as a tensor on the device. Through pinned memory, since any other copy waits for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def host_word(device: torch.device) -> Tensor:
    """An int32 that a running kernel can read, and that the host can set without any call to the GPU."""
    with torch.inference_mode(False):
        return torch.zeros(1, dtype=torch.int32, pin_memory=device.type == "cuda")


class RecycledMemory:
    """Tensors whose addresses stay valid for as long as this object lives, as recorded calls need. The memory of one
    that is dropped goes to a later one, so that a replay works in a few warm buffers.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        free = self._free[room := 1 << size.bit_length()]
        memory = free.pop() if free else torch.empty(room, dtype=torch.uint8)
        lease = memory.numpy()[:size]  # which the tensor and all its views keep alive
        weakref.finalize(lease, free.append, memory)
        return torch.from_numpy(lease).view(dtype).view(shape)
