"""The expert worker's end of its links."""

import contextlib
import functools
import logging
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

from torch import Tensor

from moesaic.protos.contracts.settings import MAX_MICRO_BATCHES
from moesaic.protos.errors import CheckpointError
from moesaic.protos.process.logs import log_warning
from moesaic.protos.process.network import Address, listen
from moesaic.protos.process.silence import heartbeat_interval_s
from moesaic.workers.exchange import compact
from moesaic.workers.exchange.buffers import BufferPool, reply_rows, reply_view, request_views
from moesaic.workers.exchange.confirmer import Confirmer
from moesaic.workers.exchange.handshake import accept
from moesaic.workers.exchange.terms import LinkEnd
from moesaic.workers.exchange.transports.interface import Transfer, Transport
from moesaic.workers.exchange.transports.shm import receive_segment
from moesaic.workers.exchange.transports.wire import CallError, Header, Kind, LinkError, Wire

logger = logging.getLogger(__name__)

# A function of (layer, rows, expert ids, out), like `Kernels.experts`. It returns the wall-clock times at which its
# pass started and ended, in nanoseconds. Each link calls it from its own thread.
Compute = Callable[[int, Tensor, Tensor, Tensor], tuple[int, int]]

_CACHED_VIEWS = 2048


class LinkServer:
    """A server that accepts links and answers the calls on each in order. A link's failure affects no other link."""

    def __init__(self, host: str, end: LinkEnd, compute: Compute) -> None:
        self.has_linked = False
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
                    wire = Wire(self._listener.accept()[0], self._end.handshake_s)
                    threading.Thread(target=self._serve, args=(wire,), name="link", daemon=True).start()

    def _serve(self, wire: Wire) -> None:
        heartbeat = confirmer = None
        try:
            transport, max_rows = accept(wire, self._end)
            wire.established()
            self.has_linked = True
            heartbeat = threading.Thread(
                target=self._send_heartbeats, args=(wire, transport), name="heartbeat", daemon=True
            )
            heartbeat.start()
            if transport:
                confirmer = Confirmer(wire) if transport.needs_confirmation else None
                self._answer_by_transfer(wire, transport, confirmer, max_rows)
            elif wire.receive().kind == Kind.MEMORY:
                while True:
                    self._answer_in_place(wire, receive_segment(wire), max_rows)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold buffers whose memory the next link needs
            with contextlib.suppress(OSError):
                if not wire.wait_for_hang_up(0):
                    log_warning(logger, "link closed", reason=str(error))
                    wire.send_note(error=str(error), in_call=isinstance(error, CallError))
                    wire.wait_for_hang_up(self._timeout_s)  # so that the caller reads the reason before the hang-up
        wire.hang_up()
        if heartbeat:
            heartbeat.join()
        if confirmer:
            confirmer.close()
        wire.close()

    def _answer_in_place(self, wire: Wire, memory: Tensor, max_rows: int) -> None:
        """Answer calls in the caller's shared memory, until it sends a new segment."""
        terms = self._end.terms
        request_at = functools.lru_cache(_CACHED_VIEWS)(lambda start, rows: request_views(terms, memory[start:], rows))
        reply_at = functools.lru_cache(_CACHED_VIEWS)(lambda start, rows: reply_view(terms, memory[start:], rows))
        while (call := wire.receive()).kind != Kind.MEMORY:
            self._check(call, max_rows)
            reply = reply_at(call.reply_at, reply_rows(terms, call.rows, call.size))
            wire.send(self._answer(call, request_at(call.request_at, call.rows), reply))

    def _answer_by_transfer(self, wire: Wire, transport: Transport, confirmer: Confirmer | None, max_rows: int) -> None:
        """Answer calls over a transport. While one is computed, the previous reply and the next requests travel."""
        slots = BufferPool(self._end, 1, max_rows).slots
        arriving: deque[tuple[Header, Transfer]] = deque()
        leaving: dict[int, Transfer] = {}
        unconfirmed: set[int] = set()  # calls for whose requests no SENT has come yet
        transport.follow_compute()

        def take_header() -> None:
            call = wire.receive()
            if call.kind == Kind.SENT and call.call in unconfirmed:
                unconfirmed.remove(call.call)
                return
            self._check(call, max_rows)
            if call.rows > slots[call.slot].most_rows:
                raise LinkError(f"{call} does not fit its buffers")
            if call.slot in leaving:
                leaving.pop(call.slot).wait()
            arriving.append((call, transport.receive(slots[call.slot].requests[0].views(call.rows)[0])))
            if confirmer:
                unconfirmed.add(call.call)
            wire.send(Header(Kind.READY, call.call))

        while True:
            while not arriving:
                if leaving and not wire.can_receive():
                    leaving.pop(next(iter(leaving))).wait()  # a send's timeout applies only while it is waited for
                else:
                    take_header()
            call, transfer = arriving.popleft()
            transfer.wait()
            while call.call in unconfirmed:
                take_header()
            slot = slots[call.slot]
            reply = slot.outputs[: reply_rows(self._end.terms, call.rows, call.size)]
            done = self._answer(call, slot.requests[0].views(call.rows), reply)
            while wire.can_receive():  # requests are small, so they go ahead of the reply
                take_header()
            transport.follow_compute()
            sending = transport.send(reply)
            wire.send(done)
            if confirmer:  # the caller does not reuse these buffers until it has the SENT
                confirmer.confirm(call.call, sending)
            else:
                leaving[call.slot] = sending

    def _check(self, call: Header, max_rows: int) -> None:
        terms = self._end.terms
        fits = 0 < call.rows <= max_rows and 0 < call.size <= call.rows * terms.top_k and call.slot < MAX_MICRO_BATCHES
        if call.kind != Kind.CALL or call.layer >= terms.layers or not fits:
            raise LinkError(f"{call} is not a valid call")

    def _answer(self, call: Header, request: tuple[Tensor, ...], reply: Tensor) -> Header:
        arrived_ns = time.monotonic_ns()
        if self._end.terms.format == "exact":
            _, expert_ids, rows = request
            started_ns, ended_ns = self._run(call.layer, rows, expert_ids, reply)
        else:
            _, expert_ids, weights, scales, values = request
            rows = compact.dequantize(scales, values, reply)
            outputs = reply.new_empty(call.size, reply.shape[1])
            started_ns, ended_ns = self._run(call.layer, rows, expert_ids, outputs)
            reply.copy_(compact.sum_outputs(outputs, expert_ids, weights))
        return Header(
            Kind.DONE, call.call, started_ns=started_ns, ended_ns=ended_ns, held_ns=time.monotonic_ns() - arrived_ns
        )

    def _run(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> tuple[int, int]:
        try:
            return self._compute(layer, rows, expert_ids, out)
        except CheckpointError as error:
            raise CallError(error) from error

    def _send_heartbeats(self, wire: Wire, transport: Transport | None) -> None:
        interval_s = heartbeat_interval_s(self._timeout_s)
        with contextlib.suppress(OSError):
            while not wire.wait_for_hang_up(interval_s) and not self._closed.is_set():
                wire.send(Header(Kind.ALIVE))
        wire.hang_up()
        if transport:
            transport.abort()
