"""Reading and writing text files, with errors that a user can act on."""

import json
import os.path
from pathlib import Path

from moesaic.protos.errors import ConfigError


def read_text(path: Path, what: str, errors: str = "strict") -> str:
    """`what` names the kind of file in an error message, as in "keys file". `errors` is as for `bytes.decode`."""
    try:
        return decode_text(path.read_bytes(), str(path), errors)
    except OSError as error:
        raise ConfigError(f"cannot read the {what} {path}: {error.strerror}") from None


def decode_text(content: bytes, source: str, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Every line end becomes a newline."""
    try:
        return content.decode(json.detect_encoding(content), errors).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ConfigError(f"{source} is not {error.encoding.upper()} text at line {line}; save it as UTF-8") from None


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write to {path}: {error.strerror}") from None


def typed_path(text: str | Path) -> Path:
    """Expand `~` as a shell does: `~name` stays if there is no such user, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
