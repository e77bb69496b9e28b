"""Showing how far a conversion has come."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

_LINES = 20  # where no bar can be redrawn, as in a log


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield the function that advances the bar."""
    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task(title, total=total)

        def advance(amount: int) -> None:
            before = int(bar.tasks[0].completed)
            bar.advance(task, amount)
            if not bar.console.is_terminal and (before + amount) * _LINES // total > before * _LINES // total:
                bar.console.print(f"{title}: {(before + amount) / total:.0%}", highlight=False)

        yield advance
