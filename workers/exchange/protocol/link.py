"""The attention worker's end of a link, whatever carries its calls."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from moesaic.protos.errors import UnavailableError
from moesaic.protos.process.silence import SilenceTimer
from moesaic.workers.exchange.protocol.buffers import RequestBuffer, Slot
from moesaic.workers.exchange.protocol.wire import CallError, Header, Kind, LinkError, Wire
from moesaic.workers.models.services.experts_interface import Waits


class LinkLostError(UnavailableError):
    """A link ended before its call was answered. The call may be sent again over another link."""


class Link(ABC):
    """A connection to one expert worker. Its watcher thread ends every wait if the peer dies or falls silent."""

    description: str
    kernels = ""  # the name of the peer's kernel set
    requests: Sequence[RequestBuffer] = ()  # for each slot, if it does not use the pool's

    def __init__(self, peer_id: str, wire: Wire, timeout_s: float) -> None:
        self.peer_id = peer_id
        self.failure: str | None = None
        self.failed_in_call = False  # whether the peer failed because its checkpoint is damaged
        self._wire = wire
        self._silence = SilenceTimer(timeout_s)
        self._changed = threading.Condition()  # notified on a failure, and when another thread finishes a call
        wire.established()
        self._watcher = threading.Thread(target=self._watch, name=f"watch {peer_id}", daemon=True)
        self._watcher.start()

    def await_release(self) -> bool:
        """Wait, at most for the timeout, until nothing can write to a lost link's buffers. Returns whether it is so."""
        return False

    def await_end(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.failure)

    def close(self) -> None:
        self._lose("the link was closed")
        self._watcher.join()

    def _listen(self, timeout_s: float) -> bool:
        """Wait for a sign of life. Returns whether the time ran out, and raises if the link has ended."""
        if not self._wire.can_receive(timeout_s):
            return True
        self._receive()
        return False

    @abstractmethod
    def _shut_down(self, failure: str) -> None:
        """Release what the link uses. The watcher thread calls this as it ends."""

    def _watch(self) -> None:
        try:
            while not self._silence.has_expired:
                if self._listen(self._silence.tick_s):
                    self._silence.tick()
            self._lose(f"it was silent for {self._silence.limit_s:g} s")
        except Exception as error:
            self._lose(error)
        self._shut_down(str(self.failure))

    def _receive(self) -> Header:
        header = self._wire.receive()
        self._silence.hear()
        if header.kind == Kind.NOTE:
            raise LinkError(f"it sent the unexpected note {self._wire.receive_note(header)}")
        return header

    def _lose(self, reason: str | Exception) -> None:
        in_call = isinstance(reason, CallError)
        if not isinstance(reason, str | LinkError):
            reason = f"its link broke ({reason})"
        with self._changed:
            if self.failure:
                return
            self.failed_in_call = in_call
            self.failure = f"expert worker {self.peer_id} was lost: {reason}"
            self._wire.hang_up()
            self._changed.notify_all()


class CallTimes(NamedTuple):
    """When the parts of one call began and ended, by the wall clock in nanoseconds. Shared memory has no transfers."""

    pass_started: int
    pass_ended: int
    send_started: int = 0
    send_ended: int = 0
    receive_started: int = 0
    receive_ended: int = 0


class Carrier(Protocol):
    """Makes the calls on all links of one kind, in one set of buffers. A peer is known by its place among all links."""

    @property
    def waits(self) -> Waits: ...

    def put(self, slot: Slot, layer: int, counts: Tensor) -> None:
        """Send the slot's requests. `counts` has each peer's numbers of rows and pairs. May raise `LinkLostError`."""

    def wait(self, slot: Slot) -> None:
        """Return once the slot has all its replies, or raise `LinkLostError`."""

    def drain(self) -> None:
        """Wait until every call is answered or its link is lost."""

    def times(self, slot: Slot) -> dict[int, CallTimes]:
        """By peer, for the calls that `wait` has just waited for."""
