"""Splitting a layer's rows into one request for each peer. A peer gets only the rows that it has an expert for."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.workers.exchange import compact
from moesaic.workers.exchange.buffers import Slot
from moesaic.workers.exchange.payloads import ALIGNMENT
from moesaic.workers.kernels.interface import Kernels, RowSplitting
from moesaic.workers.kernels.memory import upload


class Split(NamedTuple):
    """How a layer's rows were divided among the peers, and how to combine their replies."""

    counts: NDArray[np.int32]  # [peers, 2], each one's numbers of rows and pairs
    order: Tensor  # [T, K], where each pair's output will lie
    weights: Tensor


class Splitter(Protocol):
    """A function that writes each peer's request into a micro-batch's buffers."""

    def __call__(self, slot: Slot, peer_of: Tensor, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Split:
        """`peer_of` is on the host, and gives each expert's peer."""


def choose_splitter(link_format: str, kernels: Kernels, slots: list[Slot]) -> Splitter:
    if link_format == "compact":
        return split_compactly
    if not isinstance(kernels, RowSplitting):
        return split_exactly
    targets = [torch.tensor([request.memory.data_ptr() for request in slot.requests]) for slot in slots]

    def split_natively(slot: Slot, peer_of: Tensor, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Split:
        counts, order = kernels.split(rows, expert_ids, peer_of, targets[slot.index], ALIGNMENT)
        return Split(counts.numpy(), order, weights)

    return split_natively


class _PeerRows(NamedTuple):
    served: NDArray[np.bool_]  # [T, K], the pairs that this peer serves
    tokens: NDArray[np.intp]
    chosen: Tensor  # the same, on the device
    fields: list[Tensor]  # of the request, after its ids


def _rows_by_peer(slot: Slot, peer_of: Tensor, expert_ids: Tensor, counts: NDArray[np.int32]) -> Iterator[_PeerRows]:
    """Write every peer's counts. For each peer that has any pairs, write its request's ids and yield its rows."""
    ids = expert_ids.cpu().numpy()  # on a GPU this waits: the routing decides what is sent
    peer_of_pair = peer_of.numpy()[ids]
    for peer, request in enumerate(slot.requests):
        served = peer_of_pair == peer
        tokens = served.any(axis=1).nonzero()[0]
        counts[peer] = len(tokens), np.count_nonzero(served)
        if len(tokens):
            _, request_ids, *fields = request.views(len(tokens))
            request_ids.copy_(upload(np.where(served, ids, -1)[tokens], expert_ids.device))
            yield _PeerRows(served, tokens, upload(tokens, expert_ids.device), fields)


def split_exactly(slot: Slot, peer_of: Tensor, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Split:
    counts = np.empty((len(slot.requests), 2), np.int32)
    order = np.empty(expert_ids.shape, np.int32)
    start = 0
    for served, _, chosen, [request_rows] in _rows_by_peer(slot, peer_of, expert_ids, counts):
        torch.index_select(rows, 0, chosen, out=request_rows)
        pairs = int(np.count_nonzero(served))
        order[served] = np.arange(start, start + pairs)
        start += pairs
    return Split(counts, upload(order, rows.device), weights)


def split_compactly(slot: Slot, peer_of: Tensor, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Split:
    """A peer returns one weighted sum for a token. It gets weight 1 at the peer's first pair, and 0 at the others."""
    counts = np.empty((len(slot.requests), 2), np.int32)
    order = np.empty(expert_ids.shape, np.int32)
    start = 0
    counted = np.zeros(expert_ids.shape, np.float32)
    for served, tokens, chosen, [request_weights, scales, values] in _rows_by_peer(slot, peer_of, expert_ids, counts):
        torch.index_select(weights, 0, chosen, out=request_weights)
        compact.quantize(rows[chosen], scales, values)
        order[served] = start + np.arange(len(tokens)).repeat(served[tokens].sum(axis=1))
        counted[tokens, served[tokens].argmax(axis=1)] = 1
        start += len(tokens)
    return Split(counts, upload(order, rows.device), upload(counted, rows.device))
