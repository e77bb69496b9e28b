"""How a link moves payloads."""

from typing import Protocol

from torch import Tensor

CALLER, CALLEE = 0, 1  # the ranks of a link's two ends


class Transfer(Protocol):
    """A send or a receive that has been posted."""

    def wait(self) -> object:
        """Raises if the transfer fails. If the peer dies in mid-payload, that can take until the timeout."""


class Transport(Protocol):
    """The part of a link that moves payloads. Both ends must post transfers in the same order, with equal sizes."""

    description: str
    # Whether a receive can succeed although its send has failed. If so, a second thread may wait for the sends, and a
    # send and a receive may be in flight together.
    needs_confirmation: bool

    def follow_compute(self) -> None:
        """Have later transfers wait for the work that the calling thread has queued on its device."""

    def send(self, payload: Tensor) -> Transfer: ...

    def receive(self, payload: Tensor) -> Transfer: ...

    def abort(self) -> None:
        """Close the transport from any thread, and try to wake whoever waits on it."""
