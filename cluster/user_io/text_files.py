"""Reading text as people save it, and writing it."""

import json
from pathlib import Path

from moesaic.protos.errors import ConfigError


def read_text(path: Path, what: str) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise ConfigError(f"cannot read the {what} {path}: {error.strerror}") from None


def decode_text(content: bytes, source: str) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a BOM, and with any line ends made newlines.

    A byte that is not UTF-8 comes out as a lone surrogate, so that the caller can name its line: see `is_damaged`.
    """
    encoding = json.detect_encoding(content)  # it looks at the BOM, or for the zeros beside an ASCII character
    try:
        text = content.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{source} begins as {encoding.upper()}, but has {error.reason}; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write to {path}: {error.strerror}") from None


def is_damaged(line: str) -> bool:
    try:
        line.encode()
    except UnicodeEncodeError:
        return True
    return False
