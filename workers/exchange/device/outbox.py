"""An end's outbox: its layout, and the memory that two processes share for it."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moesaic.protos.contracts.settings import MAX_MICRO_BATCHES
from moesaic.workers.exchange.protocol.payloads import Payloads
from moesaic.workers.exchange.protocol.shm import Segment
from moesaic.workers.exchange.protocol.wire import Kind, LinkError, Wire
from moesaic.workers.kernels.streams import SideStream

# A letter is two int64s: the word, and from a caller, how many nanoseconds its own work before this call took.
LETTER_BYTES = 128
# A word's fields, from its lowest bits. The number counts the letter's calls, so that each word differs from the last.
PAIRS_BITS, ROWS_BITS, LAYER_BITS, NUMBER_BITS = 24, 18, 12, 8


class Outbox:
    """Memory that one process writes and another reads. It lasts for as long as either has it, dead or alive."""

    def __init__(self, payload_bytes: list[int], device: torch.device, descriptor: int | None = None) -> None:
        """With a `descriptor`, it maps the peer's outbox. Otherwise it makes a new one."""
        self.payloads_at = [MAX_MICRO_BATCHES * LETTER_BYTES]
        for size_bytes in payload_bytes:
            self.payloads_at.append(self.payloads_at[-1] + size_bytes)
        self.size_bytes = self.payloads_at.pop()
        share = _share_gpu_memory if device.type == "cuda" else _share_host_memory
        self._memory, self.address, self.descriptor = share(self.size_bytes, device, descriptor)

    def letter_address(self, slot: int) -> int:
        return self.address + slot * LETTER_BYTES

    def payload_address(self, slot: int) -> int:
        return self.address + self.payloads_at[slot]

    def payload(self, slot: int) -> Tensor:
        """A micro-batch's payload as a tensor. Only an end's own outbox can give one."""
        return torch.as_tensor(self._memory)[self.payloads_at[slot] :]


def trade_outboxes(
    wire: Wire, payloads: Payloads, max_rows: int, device: torch.device, is_caller: bool
) -> tuple[Outbox, Outbox]:
    """Make this end's outbox, and map the peer's. Returns them in that order."""
    if max_rows >= 1 << ROWS_BITS or max_rows * payloads.top_k >= 1 << PAIRS_BITS:
        raise LinkError(f"calls of {max_rows} rows are too large for an ipc link")
    _, requests, replies = map(list, zip(*payloads.buffer_sizes(max_rows), strict=True))
    own = Outbox(requests if is_caller else replies, device)
    wire.send_descriptors([own.descriptor])
    if (header := wire.receive()).kind != Kind.MEMORY:
        raise LinkError(f"it sent the unexpected note {wire.receive_note(header)}")
    [descriptor] = wire.receive_descriptors(1)
    try:
        return own, Outbox(replies if is_caller else requests, device, descriptor)
    finally:
        os.close(descriptor)


def _share_host_memory(size_bytes: int, device: torch.device, descriptor: int | None) -> tuple[Any, int, int]:
    """For Triton's interpreter, which runs the kernels on a CPU."""
    if descriptor is None:
        segment = Segment(size_bytes)
        memory = segment.memory.numpy()
        weakref.finalize(memory, lambda kept: None, segment)
        return memory, memory.ctypes.data, segment.descriptor
    mapped = torch.frombuffer(mmap.mmap(descriptor, size_bytes), dtype=torch.uint8)
    return mapped, mapped.data_ptr(), -1


def _share_gpu_memory(size_bytes: int, device: torch.device, descriptor: int | None) -> tuple[Any, int, int]:
    memory = _GpuMemory(size_bytes, device, descriptor)
    if descriptor is None:
        stream = SideStream(device)
        with stream.current():
            torch.as_tensor(memory)[: MAX_MICRO_BATCHES * LETTER_BYTES].zero_()
        stream.finish()
    return memory, memory.address, memory.descriptor


class _GpuMemory:
    """An allocation through CUDA's virtual memory calls. Unlike one with an IPC handle, it outlives its maker."""

    def __init__(self, size_bytes: int, device: torch.device, descriptor: int | None) -> None:
        from cuda.bindings import driver  # it is installed with CUDA builds of torch

        kind = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = kind
        access = driver.CUmemAccessDesc()
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (properties.location, access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index

        context = _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, device.index))
        _call(driver.cuCtxSetCurrent, context)  # it is torch's context, but this thread may not have used it yet
        smallest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        size_bytes += -size_bytes % _call(driver.cuMemGetAllocationGranularity, properties, smallest)
        with contextlib.ExitStack() as undo:
            self.descriptor = -1
            if descriptor is None:
                handle = _call(driver.cuMemCreate, size_bytes, properties, 0)
                undo.callback(driver.cuMemRelease, handle)
                self.descriptor = int(_call(driver.cuMemExportToShareableHandle, handle, kind, 0))
                undo.callback(os.close, self.descriptor)
            else:
                handle = _call(driver.cuMemImportFromShareableHandle, descriptor, kind)
                undo.callback(driver.cuMemRelease, handle)
            self.address = int(_call(driver.cuMemAddressReserve, size_bytes, 0, 0, 0))
            undo.callback(driver.cuMemAddressFree, self.address, size_bytes)
            _call(driver.cuMemMap, self.address, size_bytes, 0, handle, 0)
            undo.callback(driver.cuMemUnmap, self.address, size_bytes)
            _call(driver.cuMemSetAccess, self.address, size_bytes, [access], 1)
            undo.callback(driver.cuCtxSetCurrent, context)  # any thread may be the last to let go
            weakref.finalize(self, undo.pop_all().close).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (size_bytes,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 3,
        }


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status:
        raise LinkError(
            f"the two GPUs cannot share memory ({function.__name__}: {status.name}); use exchange.link=nccl"
        )
    return results[0] if results else None
