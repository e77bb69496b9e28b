"""A count that grows while this process loads something, so that a slow load can be told from one that hangs."""

_count = 0


def note_progress() -> None:
    """Any thread calls this after a small piece of a load. Serving a request is no progress: it would hide a hang."""
    global _count
    _count += 1


def progress_count() -> int:
    """Only a change in it has a meaning, so it does no harm if two threads' pieces count as one."""
    return _count
