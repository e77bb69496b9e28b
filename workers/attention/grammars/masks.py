"""Keeping each running sequence that has a grammar supplied with the mask of its next token."""

import time
from collections.abc import Callable, Hashable

from moesaic.protos.errors import InvalidRequestError
from moesaic.workers.attention.grammars.compiler import Constraint, Grammars
from moesaic.workers.attention.grammars.threads import GrammarThreads
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.scheduling.step import Draft

_LONGEST_WAIT_S = 0.02  # that a step waits for masks; a sequence whose mask comes later joins a later step


class Masks:
    """Asks other threads for each sequence's next mask, and stores it on the sequence when it comes.

    It belongs to the engine's thread, to which `post` hands the results.
    """

    def __init__(
        self, post: Callable[[Callable[[], None]], None], on_error: Callable[[Sequence, InvalidRequestError], None]
    ) -> None:
        self._post = post
        self._on_error = on_error
        self._threads = GrammarThreads()
        self._constraints: dict[Sequence, Constraint] = {}
        self._expected: set[Sequence] = set()  # whose masks should be in time for the next step
        self._deadline_s = 0.0

    def start(self, sequence: Sequence, grammars: Grammars, request: Hashable) -> None:
        """Compile its grammar, unless that has begun. The sequences of one `request` share one thread."""
        if sequence not in self._constraints:
            constraint = Constraint(self._threads, request, lambda got: self._post(lambda: self._take(sequence, got)))
            self._constraints[sequence] = constraint
            constraint.start(grammars, sequence.prompt.grammar, sequence.output)

    def advance(self, sequence: Sequence, tokens: list[int]) -> None:
        constraint = self._constraints[sequence]
        sequence.mask = None
        sequence.awaits_mask = True
        if constraint.is_quick:
            self._expected.add(sequence)
            self._deadline_s = time.monotonic() + _LONGEST_WAIT_S
        constraint.advance(tokens, sequence.draft.tokens if sequence.draft else ())

    def forget(self, sequence: Sequence) -> None:
        if constraint := self._constraints.pop(sequence, None):
            constraint.cancel()
            self._expected.discard(sequence)

    def worth_waiting_s(self) -> float:
        """How much longer the next step should wait for masks."""
        left_s = self._deadline_s - time.monotonic()
        return max(left_s, 0.0) if self._expected else 0.0

    def stop_waiting(self) -> None:
        """Stop waiting for the masks that are late, so that none holds up a second step."""
        self._expected.clear()

    def _take(self, sequence: Sequence, result: list[bytes] | InvalidRequestError) -> None:
        if sequence not in self._constraints:
            return
        self._expected.discard(sequence)
        if isinstance(result, InvalidRequestError):
            self._on_error(sequence, result)
        else:
            sequence.mask, *later = result
            sequence.draft = Draft(sequence.draft.tokens[: len(later)], tuple(later)) if sequence.draft else None
            sequence.awaits_mask = False
