"""Paths as people type them."""

import os.path
from pathlib import Path


def typed_path(text: str | Path) -> Path:
    """As in a shell, `~name` stays as it is if there is no such user. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
