"""The expert worker's end of a `gloo` or `nccl` link."""

import contextlib
import logging
import threading
import time
from collections import deque
from typing import NoReturn

from torch import Tensor

from moesaic.protos.contracts.settings import MAX_MICRO_BATCHES
from moesaic.protos.process.logs import log_warning
from moesaic.protos.process.silence import heartbeat_interval_s
from moesaic.workers.exchange.protocol.buffers import BufferPool, reply_rows
from moesaic.workers.exchange.protocol.received import Compute, pack_reply, unpack_request
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.exchange.protocol.wire import Header, Kind, LinkError, Wire
from moesaic.workers.exchange.transports.confirmer import Confirmer
from moesaic.workers.exchange.transports.interface import Transfer, Transport

logger = logging.getLogger(__name__)


class TransportCallee:
    """Answers one link's calls on the link's own thread, and sends its heartbeats from another."""

    def __init__(self, wire: Wire, transport: Transport, end: LinkEnd) -> None:
        self._wire = wire
        self._transport = transport
        self._end = end
        self._confirmer = Confirmer(wire, self._give_up) if transport.needs_confirmation else None
        self._heartbeat = threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True)
        self._heartbeat.start()

    def close(self) -> None:
        """Call this once the wire is hung up."""
        self._heartbeat.join()
        if self._confirmer:
            self._confirmer.close()

    def answer_calls(self, compute: Compute, max_rows: int) -> NoReturn:
        """While one call is computed, the previous reply and the next requests travel. It ends only with an error."""
        wire = self._wire
        transport = self._transport
        confirmer = self._confirmer
        slots = BufferPool(self._end, 1, max_rows).slots
        arriving: deque[tuple[Header, Transfer]] = deque()
        leaving: dict[int, Transfer] = {}
        unconfirmed: set[int] = set()  # calls for whose requests no SENT has come yet
        transport.follow_compute()

        def take_header() -> None:
            call = wire.receive()
            if call.kind == Kind.ALIVE:  # from the end of set-up
                return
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
            done = _answer(compute, call, slot.requests[0].views(call.rows), reply)
            while wire.can_receive():  # requests are small, so they do not queue behind the reply
                take_header()
            transport.follow_compute()
            sending = transport.send(reply)
            wire.send(done)
            if confirmer:  # the caller does not reuse these buffers until it has the SENT
                confirmer.confirm(call.call, sending.wait)
            else:
                leaving[call.slot] = sending

    def _check(self, call: Header, max_rows: int) -> None:
        terms = self._end.terms
        fits = 0 < call.rows <= max_rows and 0 < call.size <= call.rows * terms.top_k and call.slot < MAX_MICRO_BATCHES
        if call.kind != Kind.CALL or call.layer >= terms.layers or not fits:
            raise LinkError(f"{call} is not a valid call")

    def _give_up(self, error: Exception) -> None:
        if not self._wire.wait_for_hang_up(0):
            log_warning(logger, "link closed", reason=str(error))
        self._wire.hang_up()

    def _send_heartbeats(self) -> None:
        with contextlib.suppress(OSError):
            while not self._wire.wait_for_hang_up(heartbeat_interval_s(self._end.timeout_s)):
                self._wire.send(Header(Kind.ALIVE))
        self._wire.hang_up()
        self._transport.abort()


def _answer(compute: Compute, call: Header, request: tuple[Tensor, ...], reply: Tensor) -> Header:
    arrived_ns = time.monotonic_ns()
    unpacked = unpack_request(request, call.size, reply)
    started_ns, ended_ns = compute(call.layer, unpacked.rows, unpacked.expert_ids, unpacked.out)
    pack_reply(request, unpacked, reply)
    held_ns = time.monotonic_ns() - arrived_ns
    return Header(Kind.DONE, call.call, started_ns=started_ns, ended_ns=ended_ns, held_ns=held_ns)
