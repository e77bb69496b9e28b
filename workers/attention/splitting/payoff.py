"""Judging from the times of its steps whether a sequence decodes faster with helpers."""

_ALONE_STEPS = 3
_SHARED_STEPS = 8
_FIRST_RETIMING = 16  # shared steps; each later retiming comes after twice as many in all
_RETRY_GROWTH = 1.25  # the context must grow by this factor before a split that has lost is tried again


class Payoff:
    """Compares a sequence's steps with helpers against its fastest step of the same size without them.

    The steps without helpers are timed again now and then. The first ones are slow if they follow a long prefill, and
    later ones take longer as the context grows.
    """

    def __init__(self) -> None:
        self._alone_s: dict[int, float] = {}  # by the step's tokens
        self._alone_steps = 0
        self._losses = 0  # shared steps in a row that were no faster
        self._shared_steps = 0
        self._next_retiming = _FIRST_RETIMING
        self._least_length = 0

    def is_worth_trying(self, length: int) -> bool:
        return length >= self._least_length and self._alone_steps >= _ALONE_STEPS

    def record(self, length: int, tokens: int, seconds: float, is_shared: bool) -> None:
        if not is_shared:
            if length >= self._least_length:
                self._alone_steps += 1
                self._alone_s[tokens] = min(self._alone_s.get(tokens, seconds), seconds)
        elif tokens in self._alone_s:
            self._shared_steps += 1
            self._losses = self._losses + 1 if seconds >= self._alone_s[tokens] else 0
            if self._losses >= _SHARED_STEPS:
                self._forget_times()
                self._least_length = int(_RETRY_GROWTH * length)
            elif self._shared_steps >= self._next_retiming:
                self._forget_times()
                self._next_retiming = 2 * self._shared_steps

    def _forget_times(self) -> None:
        self._alone_s = {}
        self._alone_steps = 0
        self._losses = 0
