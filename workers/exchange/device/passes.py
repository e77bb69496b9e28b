"""An expert worker's passes on `ipc` links: the tables and buffers on the device, and the launches that use them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import int32, int64

from moesaic.workers.exchange.device import callee_kernels, picking
from moesaic.workers.exchange.device.outbox import PAIRS_BITS, ROWS_BITS, Outbox
from moesaic.workers.exchange.protocol.received import ExpertRows
from moesaic.workers.exchange.protocol.terms import LinkTerms
from moesaic.workers.kernels.formats import ExpertFormat
from moesaic.workers.kernels.gpu.launching import UNFUSED, copying_warps, padded
from moesaic.workers.kernels.interface import DeviceCall, DeviceKernels, ExpertTable
from moesaic.workers.kernels.memory import allocate, host_word

_COPYING_PROGRAMS = 256


class Inbox(NamedTuple):
    """The expert worker's end of one link."""

    outbox: Outbox
    callers_outbox: Outbox
    max_rows: int


class Passes:
    """Launches the kernels of a pass, and waits for the device only to read a result. One thread may call it."""

    def __init__(self, terms: LinkTerms, kernels: DeviceKernels, form: ExpertFormat) -> None:
        """Only experts of this `form` are computed without the host."""
        self._terms = terms
        self._kernels = kernels
        device = kernels.device
        most_links = picking.MOST_LINKS.value
        self.state = allocate((picking.STATE_WORDS.value,), int64, device)
        self.links = allocate((most_links, picking.LINK_COLUMNS.value), int64, device)
        self.load = allocate((terms.layers, terms.experts), int64, device)
        self.interrupt = host_word(device)
        self._inboxes = allocate((most_links, picking.SLOTS.value, picking.INBOX_COLUMNS.value), int64, device)
        self._tables = allocate((terms.layers, 2), int64, device)
        self._call = DeviceCall(self.state, terms.experts, form)
        self._experts: Sequence[ExpertTable] = ()
        self._link_count = 1
        self._new_buffers(1)

    def use_experts(self, tables: Sequence[ExpertTable]) -> None:
        """Compute from these tables, one for each layer. With none, every pass is left to the host."""
        addresses = torch.zeros_like(self._tables, device="cpu")
        for layer, table in enumerate(tables):
            if table.format == self._call.format:
                addresses[layer] = torch.tensor([table.blobs.data_ptr(), table.slots.data_ptr()])
        self._tables.copy_(addresses)
        self._experts = tables  # the device has only their addresses

    def set_link(self, link: int, inbox: Inbox | None) -> bool:
        """Put a link into that place of the tables, or empty it. Returns whether recorded launches are out of date."""
        self.links[link] = 0
        self._inboxes[link] = 0
        if not inbox:
            return False
        outbox, callers, max_rows = inbox
        for slot, sizes in enumerate(self._terms.payloads.buffer_sizes(max_rows)):
            letters = callers.letter_address(slot), outbox.letter_address(slot)
            payloads = callers.payload_address(slot), outbox.payload_address(slot)
            self._inboxes[link, slot] = torch.tensor([*letters, *payloads, sizes.max_rows])
        has_grown = link >= self._link_count or max_rows > len(self._rows)
        self._link_count = max(self._link_count, link + 1)
        if max_rows > len(self._rows):
            self._new_buffers(max_rows)
        return has_grown

    def run(self) -> None:
        """One whole pass."""
        self.pick()
        self.fetch()
        self.compute()
        self.answer()

    def pick(self) -> None:
        picking.pick[(1,)](
            *(self._inboxes, self.links, self.state, self._tables, self.interrupt, len(self._rows)),
            *(self._terms.layers, self._terms.top_k),
            num_warps=1,
            **UNFUSED,
        )

    def fetch(self) -> None:
        top_k = self._terms.top_k
        width = self._rows.shape[1]
        callee_kernels.gather[(min(_COPYING_PROGRAMS, len(self._rows)),)](
            *(self._inboxes, self.links, self.state, self._ids, self._rows, self._link_count),
            *(top_k, padded(top_k), width, padded(width)),
            num_warps=copying_warps(self._rows),
            **UNFUSED,
        )
        callee_kernels.check[(self._link_count,)](
            self.links, self.state, self._ids, self._terms.experts, top_k, padded(top_k), **UNFUSED
        )

    def compute(self) -> None:
        self._kernels.experts(self._rows, self._ids, self._call, self._outputs)

    def answer(self) -> None:
        terms = self._terms
        callee_kernels.scatter[(min(_COPYING_PROGRAMS, len(self._outputs)),)](
            *(self._inboxes, self.links, self.state, self._ids, self._outputs, self.load, self._link_count),
            *(terms.experts, terms.top_k, terms.width, padded(terms.width)),
            num_warps=copying_warps(self._outputs),
            **UNFUSED,
        )
        callee_kernels.publish[(1,)](self._inboxes, self.links, self.state, terms.layers, num_warps=1, **UNFUSED)

    def fetched_calls(self) -> dict[int, ExpertRows]:
        """By link, the calls of a pass that is left to the host."""
        calls = {}
        for link, (word, _, first_row, first_pair, *_) in enumerate(self.links.tolist()):
            if word:
                rows = slice(first_row, first_row + (word >> PAIRS_BITS) % (1 << ROWS_BITS))
                outputs = self._outputs[first_pair : first_pair + word % (1 << PAIRS_BITS)]
                # Copies, since a kernel is compiled for its operands' alignment.
                calls[link] = ExpertRows(self._rows[rows].clone(), self._ids[rows].clone(), outputs)
        return calls

    def _new_buffers(self, rows: int) -> None:
        terms = self._terms
        device = self._kernels.device
        field = terms.payloads.request_fields[1]
        self._ids = allocate((rows, terms.top_k), int32, device)
        self._rows = allocate((rows, *field.shape), getattr(torch, field.dtype), device)
        self._outputs = allocate((rows * terms.top_k, terms.width), self._kernels.dtype, device)
