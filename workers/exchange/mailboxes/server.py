"""The expert worker's end of `shm` and `tcp` links."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence

import torch

from moesaic.protos.process.silence import heartbeat_interval_s
from moesaic.workers.exchange.protocol.buffers import reply_rows, reply_view, request_views
from moesaic.workers.exchange.protocol.native import native
from moesaic.workers.exchange.protocol.received import ComputeTogether, PassTotals, pack_reply, unpack_request
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.exchange.protocol.wire import Header, Kind, LinkError, Wire, error_note, raise_failure
from moesaic.workers.kernels.interface import ExpertTable, NativeKernels


class MailboxServer:
    """One thread that answers the calls of all mailbox links.

    It picks, merges, computes and answers calls in native code, without the GIL. It comes back to Python only for a
    call that it has no weights for, such as one on experts in tiers, and for the compact format.
    """

    def __init__(self, end: LinkEnd, compute: ComputeTogether, merges: bool = True) -> None:
        self.native = native.Server(end.terms.to_native(), merges)
        self._terms = end.terms
        self._native_terms = end.terms.to_native()
        self._timeout_s = end.timeout_s
        self._compute = compute
        self._experts: object = None
        threading.Thread(target=self._answer_calls, name="answer calls", daemon=True).start()

    def use_experts(self, kernels: object, tables: Sequence[ExpertTable]) -> None:
        """Answer calls natively from these tables, one for each layer. Once it returns, the old ones are not in use."""
        if not isinstance(kernels, NativeKernels):
            kernels, tables = None, []
        addresses = [(table.format.numbers, table.blobs.data_ptr(), table.slots.data_ptr()) for table in tables]
        self.native.use_experts(kernels.native if kernels else None, addresses)
        self._experts = kernels, tables  # the server has only addresses

    @contextlib.contextmanager
    def holding_kernels(self) -> Iterator[None]:
        """Keep native passes from running until the block ends."""
        self.native.lock()
        try:
            yield
        finally:
            self.native.unlock()

    def set_large_call_pairs(self, pairs: int) -> None:
        self.native.set_large_call_pairs(pairs)

    def take_rows(self) -> list[int]:
        """For each layer and expert, the rows of native passes since the last call."""
        return self.native.take_rows()

    def totals(self) -> PassTotals:
        return PassTotals(*self.native.totals())

    def close(self) -> None:
        self.native.stop()

    def keep_shared_link(self, wire: Wire, max_rows: int) -> None:
        """Send heartbeats and follow the caller's changes of memory, until the link ends with an error."""
        wire.send_descriptors([self.native.bell])
        inbox: native.Inbox | None = None
        try:
            while True:
                bells = [inbox.failure_bell] if inbox else []
                if not wire.can_receive(heartbeat_interval_s(self._timeout_s), *bells):
                    wire.send(Header(Kind.ALIVE))
                elif inbox and inbox.failure:
                    raise_failure(inbox.failure)
                else:
                    old, inbox = inbox, self._open_shared_inbox(wire, max_rows)
                    if old:
                        self.native.remove(old)
                    del old  # or its segment would stay mapped
        finally:
            if inbox:
                self.native.remove(inbox)

    @contextlib.contextmanager
    def tcp_inbox(self, wire: Wire, max_rows: int) -> Iterator[native.Inbox]:
        """Within it, calls on the wire are answered, and only the inbox may read or write the wire."""
        inbox = native.Inbox.tcp(self._native_terms, max_rows, wire.fileno())
        self.native.add(inbox)
        try:
            yield inbox
        finally:
            self.native.remove(inbox)

    def keep_tcp_link(self, wire: Wire, inbox: native.Inbox) -> None:
        """Send heartbeats until the caller hangs up. Raises if the link fails."""
        while not wire.wait_for_hang_up(heartbeat_interval_s(self._timeout_s), inbox.failure_bell):
            inbox.send_heartbeat()
        raise_failure(inbox.failure)

    def _open_shared_inbox(self, wire: Wire, max_rows: int) -> native.Inbox:
        header = wire.receive()
        if header.kind != Kind.MEMORY:
            raise LinkError("the peer does not speak the link protocol")
        segment, bell = wire.receive_descriptors(2)
        try:
            inbox = native.Inbox.shared(self._native_terms, max_rows, segment, header.slot, bell)
        finally:
            os.close(segment)
            os.close(bell)
        self.native.add(inbox)
        return inbox

    def _answer_calls(self) -> None:
        while self._answer_in_python(self.native.serve()):
            pass

    def _answer_in_python(self, inboxes: list[native.Inbox]) -> bool:
        """Answer the calls that native code has left to Python. Returns whether there were any."""
        terms = self._terms
        requests, replies, calls = [], [], []
        try:
            for inbox in inboxes:
                layer, rows, pairs, request, reply = inbox.call(self._native_terms)
                requests.append(request_views(terms, torch.frombuffer(request, dtype=torch.uint8), rows))
                memory = torch.frombuffer(reply, dtype=torch.uint8)
                replies.append(reply_view(terms, memory, reply_rows(terms, rows, pairs)))
                calls.append(unpack_request(requests[-1], pairs, replies[-1]))
            if calls:
                self._compute(layer, calls)
            for index, call in enumerate(calls):
                if isinstance(call.result, Exception):
                    inboxes[index].fail(error_note(call.result))
                else:
                    pack_reply(requests[index], call, replies[index])
        except Exception as error:  # this thread must live on for the other links
            for inbox in inboxes:
                inbox.fail(error_note(error))
        return bool(inboxes)
