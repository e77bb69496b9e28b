"""The expert worker's end of its links."""

import contextlib
import logging
import socket
import threading
from collections.abc import Callable

from torch import Tensor

from moesaic.protos.network import Address, listen
from moesaic.protos.settings import heartbeat_interval_s
from moesaic.workers.exchange.handshake import accept
from moesaic.workers.exchange.terms import LinkEnd, RequestBuffer
from moesaic.workers.exchange.transport import Transport
from moesaic.workers.exchange.wire import Header, Kind, LinkError, Wire

logger = logging.getLogger(__name__)

# Takes (layer, rows, expert ids, out), as `Kernels.experts` does. Each link calls it from its own thread.
Compute = Callable[[int, Tensor, Tensor, Tensor], None]


class LinkServer:
    """Accepts links, and answers the calls on each in order. A link that fails takes no other with it."""

    def __init__(self, host: str, end: LinkEnd, compute: Compute) -> None:
        self._end = end
        self._compute = compute
        self._timeout_s = end.timeout_s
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
            transport, max_rows = accept(wire, self._end)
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

    def _answer(self, wire: Wire, transport: Transport, max_rows: int) -> None:
        terms = self._end.terms
        requests, outputs = RequestBuffer(self._end, max_rows), self._end.new_outputs(max_rows)
        transport.follow_compute()
        while True:
            kind, call, layer, row_count, pairs = header = wire.receive()
            fits = layer < terms.layers and 0 < row_count <= max_rows and 0 < pairs <= row_count * terms.top_k
            if kind != Kind.CALL or not fits:
                raise LinkError(f"{header} is not a valid call")
            payload, expert_ids, rows = requests.views(row_count)
            transfer = transport.receive(payload)
            wire.send(Header(Kind.READY, call))
            transfer.wait()

            reply = outputs[:pairs]
            self._compute(layer, rows, expert_ids, reply)
            transport.follow_compute()
            transfer = transport.send(reply)
            wire.send(Header(Kind.DONE, call))
            transfer.wait()

    def _beat(self, wire: Wire, transport: Transport) -> None:
        interval_s = heartbeat_interval_s(self._timeout_s)
        with contextlib.suppress(OSError):
            while not wire.wait_for_hang_up(interval_s) and not self._closed.is_set():
                wire.send(Header(Kind.ALIVE))
        wire.hang_up()
        transport.abort()
