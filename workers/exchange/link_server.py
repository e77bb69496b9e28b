"""Accepting an expert worker's links, and giving each a thread that keeps it."""

from __future__ import annotations

import contextlib
import logging
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from moesaic.protos.process.logs import log_warning
from moesaic.protos.process.network import Address, listen
from moesaic.workers.exchange.handshake import accept, open_transport
from moesaic.workers.exchange.mailboxes.server import MailboxServer
from moesaic.workers.exchange.protocol.received import Compute
from moesaic.workers.exchange.protocol.terms import MAILBOXES, LinkEnd
from moesaic.workers.exchange.protocol.wire import Wire, error_note
from moesaic.workers.exchange.transports.callee import TransportCallee
from moesaic.workers.exchange.transports.interface import CALLEE

if TYPE_CHECKING:
    from moesaic.workers.exchange.device.server import IpcServer

logger = logging.getLogger(__name__)


class LinkServer:
    """A server that accepts links, whose calls are answered in order. A link's failure affects no other link."""

    def __init__(
        self, host: str, end: LinkEnd, compute: Compute, mailboxes: MailboxServer | IpcServer | None = None
    ) -> None:
        """`compute` answers the calls on transports. `mailboxes` is needed if `end` offers `shm`, `tcp` or `ipc`."""
        self.has_linked = False
        self._end = end
        self._compute = compute
        self._mailboxes = mailboxes
        self._wires: set[Wire] = set()
        self._is_closed = False
        self._listener = listen(Address(host, 0), "an expert worker's links")
        self.address = Address(host, self._listener.getsockname()[1])
        threading.Thread(target=self._accept, name="accept links", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        for wire in list(self._wires):
            wire.hang_up()
        if self._mailboxes:
            self._mailboxes.close()

    def _accept(self) -> None:
        with self._listener:
            while not self._is_closed:
                with contextlib.suppress(OSError):
                    wire = Wire(self._listener.accept()[0], self._end.handshake_s)
                    threading.Thread(target=self._serve, args=(wire,), name="link", daemon=True).start()

    def _serve(self, wire: Wire) -> None:
        with contextlib.ExitStack() as stack:  # unwound only after the caller has had its reason
            stack.callback(wire.close)
            stack.callback(self._wires.discard, wire)
            with self._reporting_errors(wire, wire.send_encoded_note):
                kind, max_rows = accept(wire, self._end)
                transport = None if kind in (*MAILBOXES, "ipc") else open_transport(kind, wire, CALLEE, self._end)
                wire.established()
                self.has_linked = True
                self._wires.add(wire)
                if self._is_closed:
                    wire.hang_up()
                if transport:
                    callee = stack.enter_context(contextlib.closing(TransportCallee(wire, transport, self._end)))
                    callee.answer_calls(self._compute, max_rows)
                assert self._mailboxes
                if isinstance(self._mailboxes, MailboxServer) and kind == "tcp":
                    with (
                        self._mailboxes.tcp_inbox(wire, max_rows) as inbox,
                        self._reporting_errors(wire, inbox.send_note),
                    ):
                        self._mailboxes.keep_tcp_link(wire, inbox)
                else:
                    self._mailboxes.keep_shared_link(wire, max_rows)
            wire.hang_up()

    @contextlib.contextmanager
    def _reporting_errors(self, wire: Wire, send_note: Callable[[str], None]) -> Iterator[None]:
        """Tell the caller why its link ends, unless it has ended the link itself."""
        try:
            yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold buffers whose memory the next link needs
            with contextlib.suppress(OSError):
                if not wire.wait_for_hang_up(0):
                    log_warning(logger, "link closed", reason=str(error))
                    send_note(error_note(error))
                    wire.wait_for_hang_up(self._end.timeout_s)  # so that it reads the reason before the hang-up
