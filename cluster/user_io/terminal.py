"""Printing messages at the command line."""

import shlex
import shutil
import sys
from pathlib import Path


def say(text: str) -> None:
    print(text, flush=True)


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)


def invocation() -> str:
    """Return what to type in the current folder to run this installation's `moesaic`."""
    script = Path(sys.executable).with_name("moesaic")
    if not script.exists() or shutil.which("moesaic") == str(script):
        return "moesaic"
    return shlex.quote(str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script))
