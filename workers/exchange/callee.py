"""The expert worker's end of its links."""

import contextlib
import logging
import socket
import threading
from collections.abc import Callable

from torch import Tensor

from moesaic.protos.network import Address, listen
from moesaic.protos.settings import heartbeat_interval_s
from moesaic.workers.exchange.terms import LinkTerms, RequestBuffer
from moesaic.workers.exchange.transport import CALLEE, GlooTransport, Transport
from moesaic.workers.exchange.wire import Header, Kind, LinkError, Wire

logger = logging.getLogger(__name__)

# (layer, rows, expert ids, out) -> the number of rows written to out. Each link calls it from its own thread.
Compute = Callable[[int, Tensor, Tensor, Tensor], int]


class LinkServer:
    """Accepts links, and answers the calls on each in order. A link that fails takes no other with it."""

    def __init__(self, host: str, terms: LinkTerms, compute: Compute, timeout_s: float) -> None:
        self._terms = terms
        self._compute = compute
        self._timeout_s = timeout_s
        self._closed = threading.Event()
        self._listener = listen(Address(host, 0), "an expert worker's links")
        self.address = Address(host, self._listener.getsockname()[1])
        threading.Thread(target=self._accept, name="accept links", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener:
            while not self._closed.is_set():
                with contextlib.suppress(OSError):
                    wire = Wire(self._listener.accept()[0], self._timeout_s)
                    threading.Thread(target=self._serve, args=(wire,), name="link", daemon=True).start()

    def _serve(self, wire: Wire) -> None:
        heartbeat = None
        try:
            max_rows = self._greet(wire)
            transport = GlooTransport(wire, CALLEE, self._timeout_s)
            wire.established()
            heartbeat = threading.Thread(target=self._beat, args=(wire, transport), name="heartbeat", daemon=True)
            heartbeat.start()
            self._answer(wire, transport, max_rows)
        except Exception as error:
            with contextlib.suppress(OSError):
                if not wire.wait_for_hang_up(0):
                    logger.warning("Closing a link: %s", error)
                    wire.send_note(error=str(error))
                    wire.wait_for_hang_up(self._timeout_s)  # so that the caller reads why, before it sees that
        wire.hang_up()
        if heartbeat:
            heartbeat.join()
        wire.close()

    def _greet(self, wire: Wire) -> int:
        offer = wire.receive_note()
        self._terms.check(offer["terms"])
        if offer["transport"] != "gloo":
            raise LinkError(f"the transport '{offer['transport']}' is not supported")
        wire.send_note(accepted=True)
        return int(offer["max_rows"])

    def _answer(self, wire: Wire, transport: Transport, max_rows: int) -> None:
        terms = self._terms
        requests, outputs = RequestBuffer(terms, max_rows), terms.new_outputs(max_rows)
        while True:
            kind, call, layer, row_count, pairs = header = wire.receive()
            if kind != Kind.CALL or layer >= terms.layers or not 0 < row_count <= max_rows:
                raise LinkError(f"{header} is not a valid call")
            payload, expert_ids, rows = requests.views(row_count)
            transfer = transport.receive(payload)
            wire.send(Header(Kind.READY, call))
            transfer.wait()

            # A reply of another size than the caller expects would abort its process, or pass for a whole one.
            if (count := self._compute(layer, rows, expert_ids, outputs)) != pairs:
                raise LinkError(f"a call announced {pairs} pairs and held {count}")
            transfer = transport.send(outputs[:pairs])
            wire.send(Header(Kind.DONE, call))
            transfer.wait()

    def _beat(self, wire: Wire, transport: Transport) -> None:
        interval_s = heartbeat_interval_s(self._timeout_s)
        with contextlib.suppress(OSError):
            while not wire.wait_for_hang_up(interval_s) and not self._closed.is_set():
                wire.send(Header(Kind.ALIVE))
        wire.hang_up()
        transport.abort()
