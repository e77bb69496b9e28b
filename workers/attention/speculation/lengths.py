"""Choosing the length of each sequence's draft."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_LEAST_GAIN = 1.03  # the chances and the costs are both estimates


def choose_lengths(
    chances: Sequence[Sequence[float]], sure_tokens: int, step_s: NDArray[np.float64], pass_s: float
) -> list[int]:
    """The lengths with which the next step should make the most tokens per second.

    For each sequence, `chances` has the probability that its first drafted token is accepted, that its first two are,
    and so on. `step_s` has the step's time by its number of drafted tokens, and so also limits that. Drafting takes
    `pass_s` for each token of the longest draft.
    """
    offers = sorted((-chance, depth, index) for index, own in enumerate(chances) for depth, chance in enumerate(own, 1))
    offers = offers[: len(step_s) - 1]
    expected = sure_tokens - np.cumsum([0, *(negated for negated, _, _ in offers)])
    passes = np.maximum.accumulate([0, *(depth for _, depth, _ in offers)])
    # A short draft can lose where a long one wins, so every count is tried.
    rates = expected / (step_s[: len(expected)] + passes * pass_s)
    rates[0] *= _LEAST_GAIN
    lengths = Counter(index for _, _, index in offers[: rates.argmax()])
    return [lengths[index] for index in range(len(chances))]
