"""Accepting an expert worker's links, and giving each a thread that keeps it."""

from __future__ import annotations

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from moesaic.protos.process.logs import log_warning
from moesaic.workers.exchange.handshake import accept, open_transport
from moesaic.workers.exchange.mailboxes.server import MailboxServer
from moesaic.workers.exchange.protocol.acceptor import Acceptor
from moesaic.workers.exchange.protocol.received import Compute
from moesaic.workers.exchange.protocol.terms import MAILBOXES, ROWS, LinkEnd
from moesaic.workers.exchange.protocol.wire import Wire, error_note
from moesaic.workers.exchange.rows.callee import RowSource, answer_row_calls
from moesaic.workers.exchange.transports.callee import TransportCallee
from moesaic.workers.exchange.transports.interface import CALLEE

if TYPE_CHECKING:
    from moesaic.workers.exchange.device.server import IpcServer

logger = logging.getLogger(__name__)


class Answerers(NamedTuple):
    """What answers the calls on each kind of link."""

    compute: Compute  # on transports
    mailboxes: MailboxServer | IpcServer | None  # on `shm`, `tcp` and `ipc`, if the worker offers any of those


class LinkServer:
    """A server that accepts links, whose calls are answered in order. A link's failure affects no other link."""

    def __init__(
        self,
        host: str,
        end: LinkEnd,
        compute: Compute,
        mailboxes: MailboxServer | IpcServer | None = None,
        background: Answerers | None = None,
        rows: RowSource | None = None,
    ) -> None:
        """`compute` and `mailboxes` are as in `Answerers`. `background` takes the links of prefill workers."""
        self.has_linked = False
        self._end = replace(end, transports=(*end.transports, ROWS)) if rows else end
        self._rows = rows
        self._usual = Answerers(compute, mailboxes)
        self._background = background
        self._wires: set[Wire] = set()
        self._is_closed = False
        self._acceptor = Acceptor(host, "an expert worker's links", end.handshake_s, self._serve)
        self.address = self._acceptor.address

    def close(self) -> None:
        self._is_closed = True
        self._acceptor.close()
        for wire in list(self._wires):
            wire.hang_up()
        for answerers in (self._usual, self._background):
            if answerers and answerers.mailboxes:
                answerers.mailboxes.close()

    def _serve(self, wire: Wire) -> None:
        with contextlib.ExitStack() as stack:  # unwound only after the caller has had its reason
            stack.callback(wire.close)
            stack.callback(self._wires.discard, wire)
            with self._reporting_errors(wire, wire.send_encoded_note):
                kind, max_rows, is_background = accept(wire, self._end)
                compute, mailboxes = self._background if is_background and self._background else self._usual
                has_transport = kind not in (*MAILBOXES, "ipc", ROWS)
                transport = open_transport(kind, wire, CALLEE, self._end) if has_transport else None
                wire.established()
                if kind != ROWS:
                    self.has_linked = True
                self._wires.add(wire)
                if self._is_closed:
                    wire.hang_up()
                if self._rows and kind == ROWS:
                    answer_row_calls(wire, self._rows, max_rows, self._end.timeout_s)
                if transport:
                    callee = stack.enter_context(contextlib.closing(TransportCallee(wire, transport, self._end)))
                    callee.answer_calls(compute, max_rows)
                assert mailboxes
                if isinstance(mailboxes, MailboxServer) and kind == "tcp":
                    with mailboxes.tcp_inbox(wire, max_rows) as inbox, self._reporting_errors(wire, inbox.send_note):
                        mailboxes.keep_tcp_link(wire, inbox)
                else:
                    mailboxes.keep_shared_link(wire, max_rows)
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
