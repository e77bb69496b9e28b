"""The KV cache's memory, and the block tables through which kernels read it."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.protos.inference_pb2 import RoutedExperts
from moesaic.workers.attention.scheduling.step import StepPlan
from moesaic.workers.kernels.memory import CPU, allocate, upload
from moesaic.workers.models.decoder import Decoder, Stores
from moesaic.workers.models.layers.cache_spec import total_bytes


class KvCache:
    """The runner's side of the KV cache. Its tables follow the cache manager's, by the updates in each plan.

    Kernels look a sequence's table up by its id. So no step copies a table, and the host's work for a step does not
    depend on how long its sequences are.
    """

    def __init__(
        self, decoder: Decoder, blocks: int | Sequence[int], max_running: int, keeps_routes: bool = False
    ) -> None:
        """`blocks` is the size of each of the cache's pools."""
        layout = decoder.spec.cache
        kernels = decoder.kernels
        self.blocks = layout.pool_sizes(blocks)
        self.size_bytes = total_bytes(self.blocks, decoder.block_bytes)
        self.max_running = max_running
        self.layers, stacks = decoder.new_caches(self.blocks)
        self.tensors = [[_as_bytes(stack) for stack in own] for own in stacks]  # of each pool, as [any, blocks, bytes]
        on_host = allocate((len(layout.groups), max_running, decoder.most_blocks), torch.int32)
        self.host_tables = on_host.numpy()  # [groups, sequence ids, most blocks]
        self.tables = on_host.to(kernels.device)  # on a CPU, the same memory
        spec = decoder.spec
        routes_shape = spec.moe_layer_count, self.blocks[0] * BLOCK_TOKENS, spec.top_k
        self.stores = Stores(self.tables, allocate(routes_shape, torch.int32, kernels.device) if keeps_routes else None)
        if self.stores.routes is not None:
            self.tensors[0].append(_as_bytes(self.stores.routes.view(len(self.stores.routes), self.blocks[0], -1)))

    def shared_with(self, decoder: Decoder) -> Self:
        """The cache of a second model with one group of layers. It becomes a part of the first group's blocks."""
        twin = copy.copy(self)
        twin.layers, [stacks] = decoder.new_caches(self.blocks[:1])
        twin.host_tables = self.host_tables[:1]
        twin.stores = Stores(self.tables[:1])
        self.tensors[0] += map(_as_bytes, stacks)
        self.size_bytes += self.blocks[0] * decoder.block_bytes[0]
        return twin

    @staticmethod
    def block_bytes(decoder: Decoder, keeps_routes: bool) -> list[int]:
        """The size of one block in each pool."""
        routes_bytes = decoder.spec.moe_layer_count * BLOCK_TOKENS * decoder.spec.top_k * torch.int32.itemsize
        return [decoder.block_bytes[0] + (routes_bytes if keeps_routes else 0), *decoder.block_bytes[1:]]

    def routed_experts(self, sequence_id: int, start: int, end: int) -> RoutedExperts:
        """The experts of the tokens at these positions, whether they were computed now or found in the cache."""
        routes = self.stores.routes
        assert routes is not None
        places, offsets = np.divmod(np.arange(start, end), BLOCK_TOKENS)
        slots = self.host_tables[0, sequence_id, places] * BLOCK_TOKENS + offsets
        ids = routes.index_select(1, upload(slots, routes.device)).transpose(0, 1).cpu().numpy()
        return RoutedExperts(layers=len(routes), top_k=routes.shape[2], ids=ids.astype("<u2").tobytes())

    def update(self, plan: StepPlan) -> None:
        if not plan.table_updates:
            return
        groups, sequence_ids, places, blocks = np.asarray(plan.table_updates).reshape(-1, 4).T
        self.host_tables[groups, sequence_ids, places] = blocks
        if self.tables.device != CPU:
            # A plan may write one entry twice, and a GPU keeps no order. So each gets the value that it ends with.
            entries = np.asarray(np.ravel_multi_index((groups, sequence_ids, places), self.host_tables.shape))
            values = self.host_tables.take(entries)
            self.tables.view(-1).index_copy_(0, upload(entries, self.tables.device), upload(values, self.tables.device))


def _as_bytes(stack: Tensor) -> Tensor:
    return stack.flatten(2).view(torch.uint8)
