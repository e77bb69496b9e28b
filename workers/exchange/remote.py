"""The seam for experts that live in expert workers."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moesaic.protos.placement import Placement
from moesaic.workers.exchange.caller import Call, Link
from moesaic.workers.exchange.seam import Handle
from moesaic.workers.exchange.terms import LinkEnd, RequestBuffer
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.memory import upload

MAX_IN_FLIGHT = 2


@dataclass(frozen=True)
class _Buffers:
    """All that one dispatch needs. The peers' replies lie end to end in `outputs`."""

    requests: list[RequestBuffer]
    outputs: Tensor


@dataclass(frozen=True)
class _Dispatch:
    buffers: _Buffers
    calls: list[tuple[Link, Call]]
    order: Tensor  # [T, K], where each pair's output will lie
    weights: Tensor


class RemoteExperts:
    is_local = False

    def __init__(
        self, links: Mapping[str, Link], placement: Placement, end: LinkEnd, kernels: Kernels, max_rows: int
    ) -> None:
        self._links = list(links.values())
        self._kernels = kernels
        peers = {worker_id: peer for peer, worker_id in enumerate(links)}
        self._peer_of = np.array([[peers[holders[0]] for holders in layer] for layer in placement.holders])
        self._free = [
            _Buffers([RequestBuffer(end, max_rows) for _ in links], end.new_outputs(max_rows))
            for _ in range(MAX_IN_FLIGHT)
        ]

    def dispatch(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Handle:
        """Sends each peer only the rows that it has an expert for, and each of those once."""
        self._kernels.rest()
        buffers = self._free.pop()
        ids, device = expert_ids.cpu().numpy(), rows.device  # on a GPU this waits: the routing decides what is sent
        peer_of_pair = self._peer_of[layer][ids]
        order = np.empty_like(ids)
        calls, start = [], 0
        for peer, link in enumerate(self._links):
            served = peer_of_pair == peer
            tokens = served.any(axis=1).nonzero()[0]
            if not len(tokens):
                continue
            payload, request_ids, request_rows = buffers.requests[peer].views(len(tokens))
            request_ids.copy_(upload(np.where(served, ids, -1)[tokens], device))
            torch.index_select(rows, 0, upload(tokens, device), out=request_rows)
            end = start + int(np.count_nonzero(served))
            calls.append((link, link.start(layer, len(tokens), payload, buffers.outputs[start:end])))
            order[served] = np.arange(start, end)
            start = end
        return _Dispatch(buffers, calls, upload(order, device), weights)

    def combine(self, handle: _Dispatch) -> Tensor:
        # If a wait fails, the buffers stay out of the pool: a frozen peer may wake and write to them.
        for link, call in handle.calls:
            link.wait(call)
        total = self._kernels.combine(handle.buffers.outputs, handle.order, handle.weights)
        self._free.append(handle.buffers)
        return total

    def close(self) -> None:
        for link in self._links:
            link.close()
