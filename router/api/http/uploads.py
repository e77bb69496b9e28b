"""A request's body as it arrives: expanded if it is compressed, and within the limit both before and after."""

import asyncio
import zlib
from collections.abc import Callable

from starlette.datastructures import Headers

from moesaic.protos.errors import InvalidRequestError
from moesaic.router.api.http.errors import BodyTooLargeError, UnsupportedEncodingError
from moesaic.router.messages.validation import MAX_REQUEST_BYTES

_PLAIN = ("", "identity", "utf-8")  # some clients name their character set here
_COMPRESSED = ("gzip", "x-gzip", "deflate")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_STEP_BYTES = 256 << 10  # that are expanded before other calls get a turn


class Upload:
    """Collects one request's body."""

    def __init__(self, headers: Headers, hold: Callable[[int], None]) -> None:
        """`hold` is told the size of the body so far, before it is kept, and may raise."""
        self._encoding = headers.get("content-encoding", "").lower()
        if self._encoding not in _PLAIN + _COMPRESSED:
            raise UnsupportedEncodingError(
                f"Content-Encoding '{self._encoding}' is not supported: use gzip, or leave the header out"
            )
        _check_size("the body", int(headers.get("content-length", 0)))
        self._expander = zlib.decompressobj(_GZIP_OR_ZLIB) if self._encoding in _COMPRESSED else None
        self._hold = hold
        self._received_bytes = 0
        self._body = bytearray()

    async def add(self, data: bytes) -> None:
        self._received_bytes += len(data)
        _check_size("the body", self._received_bytes)
        if not self._expander:
            self._keep(data)
            return
        try:
            while expanded := self._expander.decompress(data, _STEP_BYTES):
                _check_size("the expanded body", len(self._body) + len(expanded))
                self._keep(expanded)
                data = self._expander.unconsumed_tail
                await asyncio.sleep(0)
        except zlib.error:
            raise InvalidRequestError(f"the body is not valid {self._encoding}, as Content-Encoding says") from None
        if self._expander.unused_data:
            raise InvalidRequestError(f"the body goes on after the end of its {self._encoding} data")

    def whole(self) -> bytes:
        if self._expander and not self._expander.eof:
            raise InvalidRequestError(f"the body's {self._encoding} data is cut short")
        return bytes(self._body)

    def discard(self) -> None:
        """Free the memory at once, though a traceback may keep this object."""
        self._body.clear()

    def _keep(self, data: bytes) -> None:
        self._hold(len(self._body) + len(data))
        self._body += data


def _check_size(what: str, size_bytes: int) -> None:
    if size_bytes > MAX_REQUEST_BYTES:
        raise BodyTooLargeError(f"{what} is larger than the limit of {MAX_REQUEST_BYTES:,} bytes")
