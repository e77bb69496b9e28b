"""Reading and writing text files, with errors that a user can act on."""

import json
from pathlib import Path

from moesaic.protos.errors import ConfigError


def read_text(path: Path, what: str) -> str:
    """`what` names the kind of file in an error message, as in "keys file"."""
    return decode_text(_read_bytes(path, what), str(path))


def read_utf8_lines(path: Path, what: str) -> list[bytes]:
    """Read a file's lines as UTF-8 bytes, for a caller that decodes each line and can go on after a bad one."""
    content = _read_bytes(path, what)
    if not json.detect_encoding(content).startswith("utf-8"):
        content = decode_text(content, str(path)).encode()
    return content.splitlines()


def decode_text(content: bytes, source: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Every line end becomes a newline."""
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ConfigError(f"{source} is not {error.encoding.upper()} text at line {line}; save it as UTF-8") from None


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write to {path}: {error.strerror}") from None


def _read_bytes(path: Path, what: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the {what} {path}: {error.strerror}") from None
