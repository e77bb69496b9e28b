"""Splitting a layer's rows into requests on the device, so that the split can be part of a CUDA graph."""

import torch
from torch import Tensor, int32, int64

from moesaic.protos.contracts.settings import MAX_MICRO_BATCHES, MAX_WORKERS
from moesaic.workers.exchange.device import split_kernels
from moesaic.workers.exchange.protocol.buffers import Slot, Split
from moesaic.workers.exchange.protocol.terms import LinkTerms
from moesaic.workers.kernels.gpu.launching import ALL_REGISTERS, UNFUSED, copying_warps, padded
from moesaic.workers.kernels.interface import DeviceKernels
from moesaic.workers.kernels.memory import allocate

_PROGRAMS = 32  # that share out the peers


class DeviceSplitter:
    """A `Splitter` whose tables lie at fixed addresses on the device, whatever the peers and the routes."""

    def __init__(self, terms: LinkTerms, kernels: DeviceKernels) -> None:
        self._terms = terms
        self._kernels = kernels
        device = kernels.device
        self._peer_of = allocate((terms.layers, terms.experts), int32, device)
        self._requests = allocate((MAX_MICRO_BATCHES, MAX_WORKERS), int64, device)
        self._peers = allocate((1,), int32, device)
        self._all_rows = torch.full((1,), torch.iinfo(int32).max, dtype=int32, device=device)

    def use(self, slots: list[Slot], peer_of: Tensor) -> None:
        addresses = torch.tensor([[request.memory.data_ptr() for request in slot.requests] for slot in slots])
        self._requests[:, : addresses.shape[1]] = addresses
        self._peers.fill_(addresses.shape[1])
        self._peer_of.copy_(peer_of)

    def split(
        self, slot: Slot, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor, real_rows: Tensor | None = None
    ) -> Split:
        """`real_rows`, on the device, says how many rows are not padding. `counts` stays there too."""
        tokens, top_k = expert_ids.shape
        real_rows = self._all_rows if real_rows is None else real_rows
        if self._terms.fp8_rows:
            rows = self._kernels.to_fp8(rows, self._terms.fp8_rows)
        counts = expert_ids.new_empty(MAX_WORKERS, 2)
        order, places = torch.empty_like(expert_ids), torch.empty_like(expert_ids)
        routes = expert_ids, self._peer_of[layer], self._requests[slot.index]
        split_kernels.place_pairs[(_PROGRAMS,)](
            *routes,
            self._peers,
            real_rows,
            counts,
            order,
            places,
            tokens,
            top_k,
            padded(top_k),
            **UNFUSED,
            **ALL_REGISTERS,
        )
        split_kernels.write_requests[tokens, top_k](
            *(rows, *routes, real_rows, counts, order, places, top_k, rows.shape[1], padded(rows.shape[1])),
            num_warps=copying_warps(rows),
            **UNFUSED,
        )
        return Split(counts, order, weights)
