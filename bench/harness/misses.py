"""How a benchmark ends when it has missed a target."""

import sys


def exit_if_missed(misses: list[str]) -> None:
    if misses:
        sys.exit(f"Missed: {'; '.join(misses)}.")
