"""A link's plain socket: fixed headers, and JSON notes for the handshake and for errors."""

import contextlib
import enum
import fcntl
import json
import os
import select
import socket
import struct
import termios
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from moesaic.protos.errors import CheckpointError

_HEADER = struct.Struct("<6I5Q")
_MAX_NOTE_BYTES = 1 << 16
_UNACKNOWLEDGED_MS = 30_000  # then the kernel ends a connection to a peer that is cut off
_HUNG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)


class LinkError(Exception):
    """A failure after which a link cannot be used."""


class CallError(LinkError):
    """A call failed because the callee's checkpoint is damaged. Nothing is wrong with the network."""


class Kind(enum.IntEnum):
    """The kinds of header. The docstrings of `mailboxes`, `rows` and `transports` say when each is sent."""

    NOTE = 0x4D4F45  # far from zero, so that another protocol's client is refused at its first bytes
    CALL = enum.auto()
    READY = enum.auto()
    DONE = enum.auto()
    ALIVE = enum.auto()
    MEMORY = enum.auto()
    SENT = enum.auto()
    PART = enum.auto()


class Header(NamedTuple):
    """A message of fixed size on a wire."""

    kind: int
    call: int = 0
    layer: int = 0
    rows: int = 0
    size: int = 0  # a CALL's (row, expert) pairs; the rows that follow a DONE or a PART on tcp; a NOTE's bytes
    slot: int = 0  # the micro-batch whose buffers a CALL uses; in a MEMORY, the peer's place among the mailboxes
    request_at: int = 0  # where in shared memory its payloads lie
    reply_at: int = 0
    started_ns: int = 0  # a DONE's pass over the experts, on the callee's wall clock
    ended_ns: int = 0
    held_ns: int = 0  # the time of that pass, plus the call's wait for it


def error_note(error: Exception) -> str:
    """The note that tells a caller why its link ends."""
    return json.dumps({"error": f"{error!s:.4000}", "in_call": isinstance(error, CallError | CheckpointError)})


def raise_failure(failure: tuple[bytes, bool] | None) -> None:
    """Raise the failure of a native channel or inbox, if it has one. That is a reason, or else a whole note."""
    if failure:
        reason, is_note = failure
        raise LinkError(f"it sent the unexpected note {_decode_note(reason)}" if is_note else reason.decode())


def _decode_note(encoded: bytes) -> dict[str, Any]:
    try:
        note = dict(json.loads(encoded))
    except (ValueError, TypeError, RecursionError):
        raise LinkError("the peer does not speak the link protocol") from None
    if "error" in note:
        raise (CallError if note.get("in_call") else LinkError)(str(note["error"]).encode(errors="replace").decode())
    return note


class Wire:
    """The socket that carries a link's headers and notes. Any thread may send, and one at a time may receive."""

    def __init__(self, connection: socket.socket, timeout_s: float) -> None:
        """`timeout_s` bounds each wait until `established`."""
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
        connection.settimeout(timeout_s)
        self.local_host: str = connection.getsockname()[0]
        self._socket = connection
        self._signs_skipped = 0
        self._sending = threading.Lock()
        self._closing = threading.Lock()  # or `hang_up` could hit another socket that has got the same number

    def move_to(self, connection: socket.socket) -> None:
        """Continue over another socket. This is allowed only during the handshake."""
        connection.settimeout(self._socket.gettimeout())
        self._socket.close()
        self._socket = connection

    def set_timeout(self, timeout_s: float) -> None:
        """Change the bound on each wait."""
        self._socket.settimeout(timeout_s)

    def limit_receives(self, timeout_s: float) -> None:
        """Bound each receive on the established wire. A send may still wait for a busy peer, until `hang_up`."""
        seconds, microseconds = divmod(round(timeout_s * 1e6), 1_000_000)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, microseconds))

    def established(self) -> None:
        """From here on a receive may wait for ever, as it does on an idle link. `hang_up` wakes it."""
        self._socket.settimeout(None)

    def send(self, header: Header, body: bytes | memoryview = b"") -> None:
        with self._sending:
            self._socket.sendall(_HEADER.pack(*header) + body)

    def receive(self) -> Header:
        start = self._socket.recv(_HEADER.size)
        if len(start) < _HEADER.size:
            if len(start) >= 4 and int.from_bytes(start[:4], "little") not in set(Kind):
                raise LinkError("the peer does not speak the link protocol")
            start += self._read(_HEADER.size - len(start))
        return Header._make(_HEADER.unpack(start))

    def send_descriptors(self, descriptors: Sequence[int], place: int = 0) -> None:
        with self._sending:
            self._socket.sendall(_HEADER.pack(*Header(Kind.MEMORY, slot=place)))
            socket.send_fds(self._socket, [b"."], descriptors)

    def receive_descriptors(self, count: int) -> list[int]:
        """Receive the descriptors that follow a MEMORY header. The caller must close them."""
        descriptors = socket.recv_fds(self._socket, 1, count)[1]
        if len(descriptors) < count:
            for descriptor in descriptors:
                os.close(descriptor)
            raise LinkError("its shared memory did not arrive")
        return descriptors

    def send_note(self, **fields: Any) -> None:
        self.send_encoded_note(json.dumps(fields))

    def send_encoded_note(self, note: str) -> None:
        self.send(Header(Kind.NOTE, size=len(note)), note.encode("ascii"))

    def receive_note(self, header: Header | None = None) -> dict[str, Any]:
        """The next note, or the one that `header` began. A note that reports an error is raised."""
        header = header or self.receive()
        while header.kind == Kind.ALIVE:
            self._signs_skipped += 1
            header = self.receive()
        if header.kind != Kind.NOTE or header.size > _MAX_NOTE_BYTES:
            raise LinkError("the peer does not speak the link protocol")
        return _decode_note(self._read(header.size))

    def send_payload(self, octets: memoryview) -> None:
        """Send the bytes that the last note has announced. No other thread may send between the two."""
        with self._sending:
            self._socket.sendall(octets)

    def receive_payload(self, octets: memoryview) -> None:
        while octets:
            if not (size := self._socket.recv_into(octets)):
                raise LinkError("its connection closed")
            octets = octets[size:]

    def signs_of_life(self) -> Hashable:
        """A value that changes with each ALIVE during set-up, whether or not a thread is waiting for a note."""
        return self._signs_skipped, fcntl.ioctl(self._socket, termios.FIONREAD, bytes(4))

    def wait_for_hang_up(self, timeout_s: float, *bells: int) -> bool:
        """Whether either end has closed the socket, or a bell has rung. Does not disturb a thread that is receiving."""
        return self._poll(_HUNG_UP, timeout_s, bells)

    def can_receive(self, timeout_s: float = 0, *bells: int) -> bool:
        """Whether a header has begun to arrive, or a bell has rung."""
        return self._poll(select.POLLIN, timeout_s, bells)

    def fileno(self) -> int:
        return self._socket.fileno()

    def hang_up(self) -> None:
        with self._closing, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Call this only when no other thread receives on the wire."""
        with self._sending, self._closing:
            self._socket.close()

    def _poll(self, events: int, timeout_s: float, bells: Sequence[int]) -> bool:
        poll = select.poll()
        poll.register(self._socket, events)
        for bell in bells:
            poll.register(bell, select.POLLIN)
        return bool(poll.poll(timeout_s * 1000))

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            more = self._socket.recv(size - len(data))
            if not more:
                raise LinkError("its connection closed")
            data += more
        return data
