"""The layout of a link's payloads, and the buffers that hold them."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, float32, int8, int32, uint8

from moesaic.protos.contracts.settings import MAX_MICRO_BATCHES
from moesaic.workers.exchange.terms import LinkEnd, LinkTerms
from moesaic.workers.exchange.transports import shm
from moesaic.workers.kernels.memory import allocate

ALIGNMENT = 64  # of every field, since a GPU kernel is compiled for its operands' alignment
SCALE_GROUP = 64  # elements of a compact row that share a scale


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _fields(terms: LinkTerms) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """One row's part of each field of a request. The first is expert ids, -1 where another worker serves one."""
    if terms.format == "exact":
        return [((terms.top_k,), int32), ((terms.width,), getattr(torch, terms.dtype))]
    groups = -(-terms.width // SCALE_GROUP)
    return [((terms.top_k,), int32), ((terms.top_k,), float32), ((groups, 1), float32), ((groups, SCALE_GROUP), int8)]


def request_bytes(terms: LinkTerms, rows: int) -> int:
    return sum(_aligned(rows * math.prod(shape) * dtype.itemsize) for shape, dtype in _fields(terms))


def request_views(terms: LinkTerms, memory: Tensor, rows: int) -> tuple[Tensor, ...]:
    """The whole payload of a request at the start of `memory`, then each of its fields."""
    with torch.inference_mode(False):  # or they could not be written to outside that mode
        views, start = [memory[: request_bytes(terms, rows)]], 0
        for shape, dtype in _fields(terms):
            size = rows * math.prod(shape) * dtype.itemsize
            views.append(memory[start : start + size].view(dtype).view(rows, *shape))
            start += _aligned(size)
    return tuple(views)


def reply_rows(terms: LinkTerms, rows: int, pairs: int) -> int:
    return pairs if terms.format == "exact" else rows


def reply_view(terms: LinkTerms, memory: Tensor, rows: int) -> Tensor:
    dtype = getattr(torch, terms.dtype)
    return memory[: rows * terms.width * dtype.itemsize].view(dtype).view(rows, terms.width)


class RequestBuffer:
    def __init__(self, terms: LinkTerms, memory: Tensor, offset: int) -> None:
        self.memory = memory
        self.offset = offset  # in the pool
        self._terms = terms
        self._views: dict[int, tuple[Tensor, ...]] = {}  # making a view costs more than a small copy

    def views(self, rows: int) -> tuple[Tensor, ...]:
        if rows not in self._views:
            self._views[rows] = request_views(self._terms, self.memory, rows)
        return self._views[rows]


@dataclass(frozen=True)
class Slot:
    """All that one dispatch needs. The peers' replies lie end to end in `outputs`."""

    index: int
    most_rows: int
    requests: list[RequestBuffer]
    outputs: Tensor
    outputs_offset: int
    row_bytes: int


class BufferPool:
    """Slot i is in use only when a step is cut into more than i equal parts, so it has room for just one of those."""

    def __init__(self, end: LinkEnd, peers: int, max_rows: int, shared: bool = False) -> None:
        terms, row_bytes = end.terms, end.terms.width * getattr(torch, end.terms.dtype).itemsize
        rows = [-(-max_rows // (index + 1)) for index in range(MAX_MICRO_BATCHES)]
        sizes = [(request_bytes(terms, count), _aligned(count * terms.top_k * row_bytes)) for count in rows]
        total = sum(peers * request + outputs for request, outputs in sizes)
        self.segment = shm.Segment(total) if shared else None
        memory = self.segment.memory if self.segment else allocate((total,), uint8, end.device)

        self._end = end
        self.slots, start = [], 0
        for index, (count, (request, outputs)) in enumerate(zip(rows, sizes, strict=True)):
            requests = [RequestBuffer(terms, memory[at:], at) for at in range(start, start + peers * request, request)]
            start += peers * request
            replies = reply_view(terms, memory[start:], count * terms.top_k)
            self.slots.append(Slot(index, count, requests, replies, start, row_bytes))
            start += outputs

    def slots_for(self, peers: int) -> list[Slot]:
        """The same memory, with a request for each of that many peers. Only a pool that is not shared can grow."""
        terms, device = self._end.terms, self._end.device
        for slot in self.slots:
            while len(slot.requests) < peers:
                assert not self.segment
                memory = allocate((request_bytes(terms, slot.most_rows),), uint8, device)
                slot.requests.append(RequestBuffer(terms, memory, 0))
        return [replace(slot, requests=slot.requests[:peers]) for slot in self.slots]
