"""An owner's view of one sibling."""

import threading
import time
from collections.abc import Callable

from torch import Tensor

from moesaic.protos.process.network import Address
from moesaic.workers.attention.splitting.messages import Kind, Mailbox
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.exchange.siblings.channel import Channel, Message
from moesaic.workers.exchange.siblings.opening import open_channel

LEAST_REST_S = 1.0
_REST_PER_WASTED_S = 50  # so that a sibling that keeps leaving or being late costs 2% of the time at most


class Helper:
    """The link to a sibling, which opens in the background, and what that sibling has of the owner's sequence."""

    def __init__(self, address: Address, end: LinkEnd) -> None:
        self.held_tokens = 0  # how many tokens it has, in the caches that keep every token
        self.has_only_heads = False  # whether it has the last of those only in the layers that are split by heads
        self.storing: int | None = None  # the round of a context that it has not confirmed yet
        self.invested_s = 0.0  # time spent on sending it the context, and on waiting for it in vain
        self.relay: Callable[[Message], None] | None = None  # it gets each DATA, on the link's thread
        self.created_s = time.monotonic()
        self._mailbox = Mailbox()
        self._channel: Channel | None = None
        self._has_opened = threading.Event()  # or failed to
        self._is_closed = False
        self._first_round = 0  # since it was last dismissed
        self._left_round = -1  # the last in which it has said that it leaves
        self._rests_until_s = 0.0
        threading.Thread(target=self._run, args=(address, end), name="hear sibling", daemon=True).start()

    @property
    def is_lost(self) -> bool:
        return self._has_opened.is_set() and (not self._channel or self._channel.has_ended)

    @property
    def has_left(self) -> bool:
        return self.is_lost or self._left_round >= self._first_round

    def is_free(self, until_s: float) -> bool:
        """Whether it can be given orders. It waits until `until_s` for the link to open."""
        self._has_opened.wait(max(until_s - time.monotonic(), 0))
        return self._has_opened.is_set() and not self.has_left and time.monotonic() >= self._rests_until_s

    def send(self, message: Message) -> None:
        if self._channel:
            self._channel.send(message)

    def take(self, kind: Kind, numbers: tuple[int, ...], until_s: float) -> Tensor | None:
        return self._mailbox.take(kind, numbers, until_s, lambda: self.has_left)

    def void(self, last_round: int) -> None:
        self.send(Message(Kind.VOID, (last_round,)))
        self._mailbox.forget_before(last_round + 1)

    def dismiss(self, last_round: int, has_failed: bool = False) -> None:
        """Have it drop the sequence. After a failure, it is not asked again for a while."""
        self.void(last_round)
        self.send(Message(Kind.LEAVE, (last_round,)))
        if has_failed:
            self._rests_until_s = time.monotonic() + max(LEAST_REST_S, _REST_PER_WASTED_S * self.invested_s)
        self._first_round = last_round + 1
        self.held_tokens = 0
        self.has_only_heads = False
        self.storing = None
        self.invested_s = 0.0

    def close(self) -> None:
        self._is_closed = True
        if self._channel:
            self._channel.close()

    def _run(self, address: Address, end: LinkEnd) -> None:
        self._channel = channel = open_channel(address, end)
        self._has_opened.set()
        if channel:
            if self._is_closed:
                channel.close()
            channel.run(self._on_message)

    def _on_message(self, message: Message) -> None:
        if message.kind == Kind.LEAVE:
            self._left_round = max(self._left_round, message.numbers[0])
            return
        if message.kind == Kind.DATA and (relay := self.relay):
            relay(message)
        self._mailbox.put(message)
