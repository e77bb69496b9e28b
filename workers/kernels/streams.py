"""Running transfers on a GPU while it computes."""

from contextlib import AbstractContextManager
from typing import Any

import torch


class SideStream:
    """A CUDA stream beside the one that computes. On a CPU it does nothing."""

    def __init__(self, device: torch.device, only_waits: bool = False) -> None:
        """torch has only a few high-priority streams, so one that `only_waits` takes a normal one."""
        self._module: Any = torch.get_device_module(device)
        self._stream = self._module.Stream(priority=0 if only_waits else -1)

    def follow_compute(self) -> None:
        """Have later work here wait for all that the calling thread has queued. The host does not wait."""
        self._stream.wait_stream(self._module.current_stream())

    def current(self) -> AbstractContextManager[None]:
        """Within it, the calling thread's work goes to this stream."""
        context: AbstractContextManager[None] = self._module.stream(self._stream)
        return context

    def finish(self) -> None:
        """Wait on the host for this stream alone."""
        event = self._module.Event()
        event.record(self._stream)
        event.synchronize()
