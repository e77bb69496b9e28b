"""What an owner and a helper say to each other, and the mailbox in which a worker waits for it."""

import threading
import time
from collections.abc import Callable
from enum import StrEnum

from torch import Tensor

from moesaic.workers.exchange.siblings.channel import Message

_POLL_S = 0.01


class Kind(StrEnum):
    """The kinds of message. The first number of each is its round, and the comments name the others.

    An order's `start` must be no later than the end of what the helper has of the sequence. At 0, it begins anew.
    """

    CONTEXT = "context"  # start, end. An order to store those tokens' blocks, which it answers with DONE.
    TOKENS = "tokens"  # start, and the end of each range up to its own. An order whose payload has its token ids.
    HEADS = "heads"  # start, end, part, parts. An order to attend for those tokens.
    VOID = "void"  # the owner has given up this round and all before it
    LEAVE = "leave"  # from either: the helper no longer holds the sequence
    DATA = "data"  # layer, and the sender's place in the round
    DONE = "done"  # the helper has carried out the order. Its payload has any routed experts.


class Mailbox:
    """The DATA and DONE messages from one peer, until they are taken."""

    def __init__(self) -> None:
        self._payloads: dict[tuple[str, tuple[int, ...]], Tensor] = {}
        self._first_round = 0
        self._changed = threading.Condition()

    def put(self, message: Message) -> None:
        with self._changed:
            if message.numbers[0] >= self._first_round:
                self._payloads[message.kind, message.numbers] = message.payload
                self._changed.notify()

    def forget_before(self, first_round: int) -> None:
        """Nothing of earlier rounds is kept or waited for from now on."""
        with self._changed:
            self._first_round = first_round = max(first_round, self._first_round)
            self._payloads = {key: own for key, own in self._payloads.items() if key[1][0] >= first_round}
            self._changed.notify()

    def take(self, kind: Kind, numbers: tuple[int, ...], until_s: float, is_off: Callable[[], bool]) -> Tensor | None:
        """Wait for a message, and return its payload. Returns None if the time is up, or the wait is called off."""
        with self._changed:
            while (payload := self._payloads.pop((kind, numbers), None)) is None:
                left_s = until_s - time.monotonic()
                if left_s <= 0 or numbers[0] < self._first_round or is_off():
                    return None
                self._changed.wait(min(left_s, _POLL_S))
            return payload
