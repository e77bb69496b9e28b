"""The buffers that hold a link's requests and replies, and typed views of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, uint8

from moesaic.workers.exchange.protocol import shm
from moesaic.workers.exchange.protocol.native import native
from moesaic.workers.exchange.protocol.payloads import aligned
from moesaic.workers.exchange.protocol.terms import LinkEnd, LinkTerms
from moesaic.workers.kernels.memory import allocate


def request_views(terms: LinkTerms, memory: Tensor, rows: int) -> tuple[Tensor, ...]:
    """Views of a request that lies at the start of `memory`: first its whole payload, and then each of its fields."""
    with torch.inference_mode(False):  # otherwise they could not be written to outside inference mode
        views = [memory[: terms.payloads.request_bytes(rows)]]
        start = 0
        for field in terms.payloads.request_fields:
            size_bytes = field.size_bytes(rows)
            views.append(memory[start : start + size_bytes].view(getattr(torch, field.dtype)).view(rows, *field.shape))
            start += aligned(size_bytes)
    return tuple(views)


def reply_rows(terms: LinkTerms, rows: int, pairs: int) -> int:
    """The number of rows in the reply to a call of that many rows and (row, expert) pairs."""
    return pairs if terms.format == "exact" else rows


def reply_view(terms: LinkTerms, memory: Tensor, rows: int) -> Tensor:
    return memory[: rows * terms.payloads.row_bytes].view(getattr(torch, terms.dtype)).view(rows, terms.width)


class RequestBuffer:
    """The memory for one request to one peer."""

    def __init__(self, terms: LinkTerms, memory: Tensor, offset: int) -> None:
        self.memory = memory
        self.offset = offset  # in the pool
        self._terms = terms
        self._views: dict[int, tuple[Tensor, ...]] = {}  # kept, since making a view costs more than a small copy

    def views(self, rows: int) -> tuple[Tensor, ...]:
        if rows not in self._views:
            self._views[rows] = request_views(self._terms, self.memory, rows)
        return self._views[rows]


@dataclass(frozen=True)
class Slot:
    """The buffers of one micro-batch: a request for each peer, and `outputs`, where their replies lie end to end."""

    index: int
    most_rows: int
    requests: list[RequestBuffer]
    outputs: Tensor
    outputs_offset: int


class Split(NamedTuple):
    """How a layer's rows were divided among the peers, and how to combine their replies."""

    counts: Tensor  # [peers or more, 2], each one's numbers of rows and pairs
    order: Tensor  # [T, K], where each pair's output will lie
    weights: Tensor


class BufferPool:
    """One allocation with the buffers of every micro-batch. If it is `shared`, it begins with the mailboxes."""

    def __init__(self, end: LinkEnd, peers: int, max_rows: int, shared: bool = False) -> None:
        terms = end.terms
        start = native.mailboxes_bytes(peers) if shared else 0
        total_bytes = start + terms.payloads.pool_bytes(peers, max_rows)
        self.segment = shm.Segment(total_bytes) if shared else None
        self.memory = memory = self.segment.memory if self.segment else allocate((total_bytes,), uint8, end.device)

        self._end = end
        self.slots = []
        for index, (rows, request_bytes, replies_bytes) in enumerate(terms.payloads.buffer_sizes(max_rows)):
            offsets = range(start, start + peers * request_bytes, request_bytes)
            requests = [RequestBuffer(terms, memory[offset:], offset) for offset in offsets]
            start += peers * request_bytes
            replies = reply_view(terms, memory[start:], rows * terms.top_k)
            self.slots.append(Slot(index, rows, requests, replies, start))
            start += replies_bytes

    def slots_for(self, brought: Sequence[Sequence[RequestBuffer]]) -> list[Slot]:
        """The same memory, with a request for each peer. Only a GPU's pool is ever asked to grow.

        `brought` has each peer's own requests, one for each slot, or none if it needs the pool's.
        """
        terms = self._end.terms
        slots = []
        for slot in self.slots:
            while len(slot.requests) < len([own for own in brought if not own]):
                assert not self.segment
                memory = allocate((terms.payloads.request_bytes(slot.most_rows),), uint8, self._end.device)
                slot.requests.append(RequestBuffer(terms, memory, 0))
            spare = iter(slot.requests)
            slots.append(replace(slot, requests=[own[slot.index] if own else next(spare) for own in brought]))
        return slots
