"""Payloads in host memory, over TCP."""

import contextlib
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import ProcessGroupGloo

from moesaic.workers.exchange.protocol.wire import Wire
from moesaic.workers.exchange.transports.interface import Transfer
from moesaic.workers.exchange.transports.rendezvous import WireStore

_PAYLOAD_TAG = 0
_UNUSED_TAG = 1


class GlooTransport:
    """A transport over a gloo group of two ranks. Each link has its own, so its loss affects no other link."""

    description = "gloo"
    needs_confirmation = False

    def __init__(self, wire: Wire, rank: int, timeout_s: float) -> None:
        gloo: Any = ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=wire.local_host)]  # the default is the host name's address
        options._timeout = timedelta(seconds=timeout_s)
        options._threads = 1
        self._peer = 1 - rank
        self._store = WireStore(wire)
        self._group = gloo(self._store, rank, 2, options)
        self._store.finish()

    def follow_compute(self) -> None:
        pass

    def send(self, payload: Tensor) -> Transfer:
        transfer: Transfer = self._group.send([payload], self._peer, _PAYLOAD_TAG)
        return transfer

    def receive(self, payload: Tensor) -> Transfer:
        transfer: Transfer = self._group.recv([payload], self._peer, _PAYLOAD_TAG)
        return transfer

    def abort(self) -> None:
        # gloo has no abort, but any wait that times out closes the group for good.
        with contextlib.suppress(RuntimeError):
            self._group.recv([torch.empty(1)], self._peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
