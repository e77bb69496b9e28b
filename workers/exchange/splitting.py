"""Dealing a layer's rows out into one request for each peer. Each gets only the rows that it has an expert for."""

from typing import Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from moesaic.workers.exchange import compact
from moesaic.workers.exchange.payloads import ALIGNMENT, Slot
from moesaic.workers.kernels.interface import Kernels, RowSplitting
from moesaic.workers.kernels.memory import upload

# Each peer's numbers of rows and pairs, and the `order` and `weights` that combine the replies.
Split: TypeAlias = tuple[list[list[int]], Tensor, Tensor]


class Splitter(Protocol):
    def __call__(self, slot: Slot, peer_of: Tensor, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Split:
        """`peer_of` is on the host, and gives each expert's peer."""


def choose_splitter(link_format: str, kernels: Kernels, slots: list[Slot]) -> Splitter:
    if link_format == "compact":
        return split_compactly
    if not isinstance(kernels, RowSplitting):
        return split_exactly
    targets = [torch.tensor([request.memory.data_ptr() for request in slot.requests]) for slot in slots]

    def split_natively(slot: Slot, peer_of: Tensor, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Split:
        return *kernels.split(rows, expert_ids, peer_of, targets[slot.index], ALIGNMENT), weights

    return split_natively


def split_exactly(slot: Slot, peer_of: Tensor, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Split:
    ids, device = expert_ids.cpu().numpy(), rows.device  # on a GPU this waits: the routing decides what is sent
    peer_of_pair, order, counts, start = peer_of.numpy()[ids], np.empty_like(ids), [], 0
    for peer, request in enumerate(slot.requests):
        served = peer_of_pair == peer
        tokens, pairs = served.any(axis=1).nonzero()[0], int(np.count_nonzero(served))
        counts.append([len(tokens), pairs])
        if pairs:
            _, request_ids, request_rows = request.views(len(tokens))
            request_ids.copy_(upload(np.where(served, ids, -1)[tokens], device))
            torch.index_select(rows, 0, upload(tokens, device), out=request_rows)
            order[served] = np.arange(start, start + pairs)
            start += pairs
    return counts, upload(order, device), weights


def split_compactly(slot: Slot, peer_of: Tensor, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Split:
    """A peer's one row for a token counts once, in the place of the first pair that the peer serves."""
    ids, device = expert_ids.cpu().numpy(), rows.device
    peer_of_pair, counts, start = peer_of.numpy()[ids], [], 0
    order, counted = np.empty_like(ids), np.zeros(ids.shape, np.float32)
    for peer, request in enumerate(slot.requests):
        served = peer_of_pair == peer
        tokens = served.any(axis=1).nonzero()[0]
        counts.append([len(tokens), int(np.count_nonzero(served))])
        if len(tokens):
            _, request_ids, request_weights, scales, values = request.views(len(tokens))
            chosen = upload(tokens, device)
            request_ids.copy_(upload(np.where(served, ids, -1)[tokens], device))
            torch.index_select(weights, 0, chosen, out=request_weights)
            compact.quantize(rows[chosen], scales, values)
            order[served] = start + np.arange(len(tokens)).repeat(served[tokens].sum(axis=1))
            counted[tokens, served[tokens].argmax(axis=1)] = 1
            start += len(tokens)
    return counts, upload(order, device), upload(counted, device)
