"""A queue of device work beside the computation. On the CPU it is torch's stand-in, which does nothing."""

from contextlib import AbstractContextManager
from typing import Any

import torch


class SideStream:
    def __init__(self, device: torch.device, only_waits: bool = False) -> None:
        """torch deals out a few streams of each priority in turn, so one that runs no work leaves the urgent ones."""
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
