"""The helpers of the one sequence that a worker shares at a time."""

import time

from moesaic.protos.process.network import Address
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.splitting.helper import LEAST_REST_S, Helper
from moesaic.workers.attention.splitting.messages import Kind
from moesaic.workers.attention.splitting.pieces import Holding, Pieces, Span
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.exchange.siblings.channel import Message

_GRACE_SHARE = 0.1  # of the timeout for a silent peer
_OPENING_SHARE = 0.3  # of the grace


class Team:
    """Finds a sequence's helpers, and brings them up to date with its context. Links outlast the sequence."""

    def __init__(self, end: LinkEnd, pieces: Pieces, most_workers: int, step_tokens: int) -> None:
        self.sequence: Sequence | None = None
        self.grace_s = _GRACE_SHARE * end.timeout_s  # how much later than expected a helper may answer
        self.last_round = 0
        self._end = end
        self._pieces = pieces
        self._most_links = most_workers - 1
        self._most_lag = most_workers * step_tokens  # in one message, which bounds the memory that messages take
        self._links: dict[str, Helper] = {}  # by address, with the latest to be used last
        self._members: set[Helper] = set()

    def new_round(self) -> int:
        self.last_round += 1
        return self.last_round

    def free_helpers(self, sequence: Sequence, workers: int) -> list[Helper]:
        """Make this the shared sequence, and return those of its first `workers - 1` helpers that take orders."""
        assert sequence.split
        if sequence is not self.sequence:
            self.disband()
            self.sequence = sequence
        helpers = [self._link(address) for address in sequence.split.helpers[: min(workers - 1, self._most_links)]]
        for helper in self._members.intersection(helpers):
            if helper.has_left:
                self.dismiss(helper, has_failed=True)
        free = [own for own in helpers if own.is_free(own.created_s + _OPENING_SHARE * self.grace_s)]
        self._members.update(free)
        return free

    def catch_up(self, helper: Helper, position: int, holding: Holding, until_s: float) -> bool:
        """Send a helper the context, until it lacks no more than one message can bring. Returns whether it is so far.

        Each message waits until the one before has been stored. What is not sent by `until_s` goes in later steps.
        """
        helper.held_tokens = min(helper.held_tokens, position)
        wait_until_s = 0.0  # a helper that was late in the last step may be frozen, so it is not waited for again
        while True:
            if helper.storing is not None and helper.take(Kind.DONE, (helper.storing,), wait_until_s) is None:
                return False
            wait_until_s = until_s
            helper.storing = None
            if position - helper.held_tokens <= self._most_lag:
                return True
            helper.storing = self.send_context(helper, helper.held_tokens + self._most_lag, holding)

    def send_context(self, helper: Helper, end: int, holding: Holding) -> int:
        """Send a helper the blocks that it lacks, up to `end`. Returns the message's round."""
        started_s = time.monotonic()
        payload = self._pieces.read(self._pieces.layers, Span(helper.held_tokens, end, has_bounded=False), holding)
        helper.send(Message(Kind.CONTEXT, (self.new_round(), helper.held_tokens, end), payload))
        helper.held_tokens = end
        helper.invested_s += time.monotonic() - started_s
        return self.last_round

    def dismiss(self, helper: Helper, has_failed: bool = False) -> None:
        helper.dismiss(self.last_round, has_failed)
        self._members.discard(helper)

    def disband(self) -> None:
        for helper in list(self._members):
            self.dismiss(helper)
        self.sequence = None

    def close(self) -> None:
        for helper in self._links.values():
            helper.close()

    def _link(self, address: str) -> Helper:
        helper = self._links.pop(address, None)
        if helper and helper.is_lost and time.monotonic() > helper.created_s + LEAST_REST_S:
            self._members.discard(helper)
            helper = None
        self._links[address] = helper = helper or Helper(Address.parse(address), self._end)
        if len(self._links) > self._most_links:  # on a GPU, each takes memory
            oldest = self._links.pop(next(iter(self._links)))
            self._members.discard(oldest)
            oldest.close()
        return helper
