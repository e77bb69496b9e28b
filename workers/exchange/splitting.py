"""Splitting a layer's rows into one request for each peer. A peer gets only the rows that it has an expert for."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from moesaic.workers.exchange.protocol import compact
from moesaic.workers.exchange.protocol.buffers import Slot
from moesaic.workers.exchange.protocol.payloads import ALIGNMENT
from moesaic.workers.kernels.interface import Kernels, NativeKernels
from moesaic.workers.kernels.memory import upload


class Split(NamedTuple):
    """How a layer's rows were divided among the peers, and how to combine their replies."""

    counts: Tensor  # [peers, 2] on the host, each one's numbers of rows and pairs
    order: Tensor  # [T, K], where each pair's output will lie
    weights: Tensor


# Writes each peer's request into a slot, given each expert's peer (on the host), the rows, their ids and their weights.
Splitter: TypeAlias = Callable[[Slot, Tensor, Tensor, Tensor, Tensor], Split]


def choose_splitter(link_format: str, kernels: Kernels, slots: list[Slot]) -> Splitter:
    if link_format == "compact" or not isinstance(kernels, NativeKernels):
        return split_in_python
    targets = [torch.tensor([request.memory.data_ptr() for request in slot.requests]) for slot in slots]

    def split_natively(slot: Slot, peer_of: Tensor, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Split:
        counts, order = kernels.split(rows, expert_ids, peer_of, targets[slot.index], ALIGNMENT)
        return Split(counts, order, weights)

    return split_natively


def split_in_python(slot: Slot, peer_of: Tensor, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Split:
    """In the compact format, a peer returns one sum for a token. Only the peer's first pair gives that any weight."""
    ids = expert_ids.cpu().numpy()  # on a GPU this waits: the routing decides what is sent
    peer_of_pair = peer_of.numpy()[ids]
    counts = np.empty((len(slot.requests), 2), np.int32)
    order = np.empty(ids.shape, np.int32)
    sum_weights = np.zeros(ids.shape, np.float32)
    start = 0
    for peer, request in enumerate(slot.requests):
        served = peer_of_pair == peer
        tokens = served.any(axis=1).nonzero()[0]
        counts[peer] = len(tokens), np.count_nonzero(served)
        if not len(tokens):
            continue
        _, request_ids, *fields = request.views(len(tokens))
        request_ids.copy_(upload(np.where(served, ids, -1)[tokens], rows.device))
        chosen = upload(tokens, rows.device)
        if len(fields) == 1:
            torch.index_select(rows, 0, chosen, out=fields[0])
            order[served] = np.arange(start, start + counts[peer, 1])
            start += counts[peer, 1]
        else:
            torch.index_select(weights, 0, chosen, out=fields[0])
            compact.quantize(rows[chosen], *fields[1:])
            order[served] = start + np.arange(len(tokens)).repeat(served[tokens].sum(axis=1))
            sum_weights[tokens, served[tokens].argmax(axis=1)] = 1
            start += len(tokens)
    weights = upload(sum_weights, rows.device) if sum_weights.any() else weights
    return Split(torch.from_numpy(counts), upload(order, rows.device), weights)
