"""Paths as people type them."""

import os.path
from pathlib import Path


def typed_path(text: str | Path) -> Path:
    """Expand `~` as a shell does: `~name` stays if there is no such user, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
