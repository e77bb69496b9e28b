"""A histogram of durations that is cheap to make and to read."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable


def bounds_s(steps: Iterable[float], powers: range) -> list[float]:
    """Each step times each power of ten, in rising order."""
    return [float(f"{step}e{power}") for power, step in itertools.product(powers, steps)]


# They are at most a third apart, so that an alert can tell a target from 1.2 times that target.
BOUNDS_S = bounds_s((1, 1.2, 1.5, 2, 2.4, 3, 4, 5, 6, 7.5), range(-3, 3))


class Durations:
    """Counts durations in the buckets that end at `BOUNDS_S`, and in one more for all that are longer."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()  # by the bucket's index
        self.sum_s = 0.0

    def add(self, duration_s: float) -> None:
        self.counts[bisect.bisect_left(BOUNDS_S, duration_s)] += 1
        self.sum_s += duration_s

    def count_up_to(self, bound_s: float) -> int:
        """How many durations are at most `bound_s`, which must be one of `BOUNDS_S`."""
        last = BOUNDS_S.index(bound_s)
        return sum(count for index, count in self.counts.items() if index <= last)

    def quantile_s(self, fraction: float) -> float:
        """An estimate by interpolation within a bucket, as Prometheus makes it. It is 0 if nothing has been counted."""
        rank = fraction * self.counts.total()
        for index, count in sorted(self.counts.items()):
            if rank <= count:
                start_s = BOUNDS_S[index - 1] if index else 0.0
                end_s = BOUNDS_S[min(index, len(BOUNDS_S) - 1)]
                return start_s + (end_s - start_s) * rank / count
            rank -= count
        return 0.0
