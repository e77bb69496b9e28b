"""A GPU's end of a link whose transport reads only host memory."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moesaic.workers.exchange.transports.interface import Transfer, Transport
from moesaic.workers.kernels.streams import SideStream


class StagedTransport:
    """A transport that copies a GPU's payloads through pinned memory for another one, on a stream of its own."""

    def __init__(self, inner: Transport, device: torch.device) -> None:
        self.description = f"{inner.description}, staged through pinned memory"
        self.needs_confirmation = inner.needs_confirmation
        self._inner = inner
        self._stream = SideStream(device)

    def follow_compute(self) -> None:
        self._stream.follow_compute()

    def send(self, payload: Tensor) -> Transfer:
        staged = _staging_for(payload)
        _copy(self._stream, staged, payload)
        return self._inner.send(staged)

    def receive(self, payload: Tensor) -> Transfer:
        staged = _staging_for(payload)
        return _Arrival(self._inner.receive(staged), self._stream, staged, payload)

    def abort(self) -> None:
        self._inner.abort()


@dataclass(frozen=True)
class _Arrival:
    transfer: Transfer
    stream: SideStream
    staged: Tensor
    payload: Tensor

    def wait(self) -> None:
        self.transfer.wait()
        _copy(self.stream, self.payload, self.staged)


def _staging_for(payload: Tensor) -> Tensor:
    return torch.empty(payload.shape, dtype=payload.dtype, pin_memory=payload.is_cuda)  # torch pools pinned memory


def _copy(stream: SideStream, target: Tensor, source: Tensor) -> None:
    with stream.current():
        target.copy_(source, non_blocking=True)
    stream.finish()
