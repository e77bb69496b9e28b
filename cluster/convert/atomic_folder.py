"""Writing a folder so that it appears complete or not at all."""

import contextlib
import os
import secrets
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path

from moesaic.protos.errors import ConfigError


@contextlib.contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """Yield a new folder beside `target`. It is renamed to `target` on success, and removed otherwise."""
    if os.path.ismount(target):
        raise ConfigError(f"{target} is a mount point, which a finished folder cannot replace: name a folder inside it")
    draft = target.with_name(f"{target.name}.partial-{secrets.token_hex(4)}")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM cleans up, like Ctrl-C
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise ConfigError(f"{target} already exists: remove it, or name another folder")
        draft.mkdir(parents=True)
        yield draft
        for path in (*draft.iterdir(), draft):
            _sync(path)
        draft.replace(target)
        _sync(target.parent)
    except OSError as error:
        raise ConfigError(f"cannot write {target}: {os.strerror(error.errno) if error.errno else error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        signal.signal(signal.SIGTERM, previous)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
