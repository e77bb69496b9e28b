"""How long to wait before trying again something that keeps failing."""

PROVEN_AFTER_S = 10.0  # a process or a link that has lasted this long does not count as failing again


class BackOff:
    """Pauses that start at `first_s`, and double up to `longest_s`."""

    def __init__(self, first_s: float, longest_s: float) -> None:
        self._first_s = first_s
        self._longest_s = longest_s
        self._next_s = first_s

    def next_pause_s(self) -> float:
        pause_s = self._next_s
        self._next_s = min(2 * pause_s, self._longest_s)
        return pause_s

    def reset(self) -> None:
        self._next_s = self._first_s
