"""How a link moves payloads."""

import base64
import contextlib
from datetime import timedelta
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._C._distributed_c10d import ProcessGroupGloo, Store

from moesaic.workers.exchange.wire import Wire

CALLER, CALLEE = 0, 1
_PAYLOAD_TAG, _UNUSED_TAG = 0, 1


class Transfer(Protocol):
    def wait(self) -> object:
        """Raises if the transfer fails. If the peer dies in mid-payload, that can take until the timeout."""


class Transport(Protocol):
    """Both ends post the same transfers in the same order, with exactly equal sizes."""

    def send(self, payload: Tensor) -> Transfer: ...

    def receive(self, payload: Tensor) -> Transfer: ...

    def abort(self) -> None:
        """Close the transport from any thread, and try to wake whoever waits on it."""


class GlooTransport:
    """A process group of two ranks that belongs to one link, so that its loss touches no other."""

    def __init__(self, wire: Wire, rank: int, timeout_s: float) -> None:
        gloo: Any = ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=wire.local_host)]  # else it binds the host name's address
        options._timeout = timedelta(seconds=timeout_s)
        options._threads = 1
        self._peer = 1 - rank
        self._store = _WireStore(wire)
        self._group = gloo(self._store, rank, 2, options)
        self._store.finish()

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


class _WireStore(Store):
    """The rendezvous of a two-rank group, over the link's own socket: no server, and no further port."""

    def __init__(self, wire: Wire) -> None:
        super().__init__()
        self._wire = wire
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = bytes(value)
        self._wire.send_note(key=key, value=base64.b64encode(value).decode())

    def get(self, key: str) -> bytes:
        while key not in self._values:
            note = self._wire.receive_note()
            self._values[note["key"]] = base64.b64decode(note["value"])
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def finish(self) -> None:
        """Leave nothing of the rendezvous unread on the wire."""
        self._wire.send_note(key="finished", value="")
        self.get("finished")
