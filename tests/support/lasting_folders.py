"""Folders for checkpoints that are written once and then shared by all the tests of a process."""

import functools
import tempfile
from pathlib import Path


@functools.cache
def _root():
    return tempfile.TemporaryDirectory(prefix="moesaic-models-")


def lasting_folder(name):
    """A new path that ends in `name`. It does not exist yet, and is removed when the process ends."""
    return Path(tempfile.mkdtemp(dir=_root().name), name)
