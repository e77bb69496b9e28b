"""Splitting a layer's rows into one request for each peer. A peer gets only the rows that it has an expert for."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from moesaic.workers.exchange.protocol import compact
from moesaic.workers.exchange.protocol.buffers import Slot, Split
from moesaic.workers.exchange.protocol.payloads import ALIGNMENT
from moesaic.workers.exchange.protocol.terms import LinkTerms
from moesaic.workers.kernels.interface import DeviceKernels, Kernels, NativeKernels
from moesaic.workers.kernels.memory import upload
from moesaic.workers.kernels.quantized import to_fp8


class Splitter(Protocol):
    """Writes each peer's request into a slot."""

    def use(self, slots: list[Slot], peer_of: Tensor) -> None:
        """Take the buffers of later calls, and each layer's and expert's peer. No call may be open."""

    def split(
        self, slot: Slot, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor, real_rows: Tensor | None = None
    ) -> Split:
        """Only a split on the device takes `real_rows`, the number of rows that are not padding."""


def choose_splitter(terms: LinkTerms, kernels: Kernels) -> Splitter:
    if terms.format == "exact" and isinstance(kernels, DeviceKernels):
        from moesaic.workers.exchange.device.splitter import DeviceSplitter  # it needs Triton

        return DeviceSplitter(terms, kernels)
    return HostSplitter(terms, kernels)


class HostSplitter:
    """A `Splitter` in C++ where the kernels have one, and otherwise in Python."""

    def __init__(self, terms: LinkTerms, kernels: Kernels) -> None:
        self._fp8_rows = terms.fp8_rows
        self._native = kernels if terms.format == "exact" and isinstance(kernels, NativeKernels) else None

    def use(self, slots: list[Slot], peer_of: Tensor) -> None:
        self._targets = [torch.tensor([request.memory.data_ptr() for request in slot.requests]) for slot in slots]
        self._peer_of = list(peer_of)

    def split(
        self, slot: Slot, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor, real_rows: Tensor | None = None
    ) -> Split:
        peer_of = self._peer_of[layer]
        if self._native:
            return Split(*self._native.split(rows, expert_ids, peer_of, self._targets[slot.index], ALIGNMENT), weights)
        rows = to_fp8(rows, self._fp8_rows) if self._fp8_rows else rows
        return split_in_python(slot, peer_of, rows, expert_ids, weights)


def split_in_python(slot: Slot, peer_of: Tensor, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Split:
    """Write each peer's request into the slot.

    In the compact format, a peer returns one sum for a token. Only the peer's first pair gives that any weight.
    """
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
