"""A GPU's streams: running transfers while it computes, waiting for its work, timing it, and recording it."""

import ctypes
import gc
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

_HIGH_PRIORITY = -1
_NON_BLOCKING = 1  # CUDA's flag for a stream that does not take turns with the default one, which computes

# By device. They are never destroyed, since torch's allocator may still record events on them.
_spare_streams: defaultdict[torch.device, deque[Any]] = defaultdict(deque)


class SideStream:
    """A CUDA stream beside the one that computes. On a CPU it does nothing."""

    def __init__(self, device: torch.device, exclusive: bool = False) -> None:
        """torch hands out the same 32 streams in turn. Work that can get stuck must take an `exclusive` one."""
        self._is_cuda = device.type == "cuda"
        self._module: Any = torch.cuda if self._is_cuda else torch.cpu
        if self._is_cuda and exclusive:
            self._stream = _take_stream(device)
            weakref.finalize(self, _spare_streams[device].append, self._stream)
        else:
            self._stream = self._module.Stream(priority=_HIGH_PRIORITY)

    def follow_compute(self) -> None:
        """Have later work here wait for all that the calling thread has queued. The host does not wait."""
        self._stream.wait_stream(self._module.current_stream())

    def current(self) -> AbstractContextManager[None]:
        """Within it, the calling thread's work goes to this stream."""
        context: AbstractContextManager[None] = self._module.stream(self._stream)
        return context

    @contextmanager
    def stepping_aside(self) -> Iterator[None]:
        """For a thread whose work goes to this stream: within it, that goes to the default one, and in order."""
        self.finish()
        with self._module.stream(torch.cuda.default_stream() if self._is_cuda else None):
            yield
            if self._is_cuda:
                record_event(self._module.current_stream()).synchronize()

    def finish(self) -> None:
        """Wait on the host for this stream alone."""
        if self._is_cuda:
            record_event(self._stream).synchronize()


class CudaCapture:
    """Records the work on a GPU as CUDA graphs, which share one pool of memory. It cannot use the default stream."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._collecting = gc.isenabled()
        gc.disable()  # freeing an old graph would spoil the capture
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")  # links' threads use CUDA too

    def end(self) -> Callable[[], object]:
        self._graph.capture_end()
        if self._collecting:
            gc.enable()
        return self._graph.replay


class Mark:
    """The point that the calling thread's stream has reached when this is made. A CPU is there at once."""

    def __init__(self, device: torch.device) -> None:
        self._host_s = time.perf_counter()
        cuda: Any = torch.cuda
        self._event = cuda.Event(enable_timing=True, blocking=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    @property
    def is_reached(self) -> bool:
        return not self._event or self._event.query()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Mark") -> float:
        """The time between the two marks. Both must have been reached."""
        return earlier._event.elapsed_time(self._event) / 1e3 if earlier._event else self._host_s - earlier._host_s


def record_event(stream: Any) -> Any:
    """An event after the work now in a CUDA stream. A thread that waits for it sleeps, where by default it spins."""
    cuda: Any = torch.cuda
    event = cuda.Event(blocking=True)
    event.record(stream)
    return event


def _take_stream(device: torch.device) -> Any:
    try:
        return _spare_streams[device].pop()
    except IndexError:
        cuda: Any = torch.cuda
        index = cuda.current_device() if device.index is None else device.index
        return cuda.ExternalStream(_create_stream(index), device)


def _create_stream(device_index: int) -> int | None:
    """The address of a new stream. torch has no call that creates one outside its pool with these flags."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(driver, name)(*arguments):
            raise RuntimeError(f"cannot create a CUDA stream: {name} failed with error {code}")

    device = ctypes.c_int()
    context = ctypes.c_void_p()
    stream = ctypes.c_void_p()
    call("cuDeviceGet", ctypes.pointer(device), device_index)
    call("cuDevicePrimaryCtxRetain", ctypes.pointer(context), device)
    call("cuCtxSetCurrent", context)  # it is torch's context, but this thread may not have used it yet
    call("cuStreamCreateWithPriority", ctypes.pointer(stream), _NON_BLOCKING, _HIGH_PRIORITY)
    return stream.value
