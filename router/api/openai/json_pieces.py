"""Writing JSON that may be huge in small pieces, so that no step holds up the event loop."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from pydantic_core import to_json

from moesaic.protos.inference_pb2 import TokenLogprob

Json: TypeAlias = dict[str, Any]

_PIECE_BYTES = 256 << 10
_SLICE_ENTRIES = 64  # the tokens whose scores are encoded in one turn of the event loop


class Pieces:
    """A long text that is kept in pieces of moderate size, so that it can join another without being copied."""

    def __init__(self) -> None:
        self._full: list[bytes] = []
        self._last = bytearray()

    def write(self, *texts: bytes) -> None:
        for text in texts:
            if len(text) >= _PIECE_BYTES or len(self._last) >= _PIECE_BYTES:
                self._full.append(bytes(self._last))
                self._last.clear()
            if len(text) >= _PIECE_BYTES:
                self._full.append(text)
            else:
                self._last += text

    def all(self) -> list[bytes]:
        return [*self._full, bytes(self._last)]


class JsonArray:
    """A JSON array that is encoded as it grows."""

    def __init__(self) -> None:
        self._pieces = Pieces()
        self._separator = b""

    def extend(self, entries: list[Any]) -> int:
        """Add the entries, and return their size in bytes."""
        if not entries:
            return 0
        text = self._separator + to_json(entries)[1:-1]
        self._separator = b","
        self._pieces.write(text)
        return len(text)

    def encode(self) -> list[bytes]:
        return [b"[", *self._pieces.all(), b"]"]


def left_open(fields: Json) -> bytes:
    """A JSON object that is ready for another field."""
    return to_json(fields)[:-1] + b","


def slices(entries: Sequence[TokenLogprob]) -> Iterator[Sequence[TokenLogprob]]:
    return (entries[start : start + _SLICE_ENTRIES] for start in range(0, len(entries), _SLICE_ENTRIES))


def label_text(label: bytes) -> str:
    """A token's bytes as a JSON string can hold them."""
    try:
        return label.decode()
    except UnicodeDecodeError:  # a part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in label)
