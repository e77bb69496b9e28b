"""Copying blocks out of and into the KV cache, on threads other than the engine's."""

import threading
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from moesaic.workers.attention.cache.block_pool import BlockPool
from moesaic.workers.attention.cache.items import Item
from moesaic.workers.kernels.streams import SideStream
from moesaic.workers.models.checkpoint.read_bytes import SECTOR_BYTES
from moesaic.workers.models.checkpoint.read_tensors import new_read_buffer


class Holder(Protocol):
    """A place on this node that may have an item. Any thread may call it, and a call may take long."""

    def has(self, item: Item) -> bool: ...

    def read(self, item: Item, buffer: memoryview) -> bool:
        """Whether the buffer now begins with the item. It must come from `BlockMemory.new_buffer`."""


class BlockMemory:
    """The worker's own cache as a `Holder`. An item's bytes are its part of each of its pool's tensors in turn."""

    def __init__(self, tensors: Sequence[Sequence[Tensor]], pools: Sequence[BlockPool]) -> None:
        """`tensors` has those of each pool, as [any, blocks, bytes]."""
        self.device = tensors[0][0].device
        self.item_bytes = [sum(tensor[:, 0].numel() for tensor in own) for own in tensors]  # for each pool
        self._tensors = tensors
        self._pools = pools
        self._local = threading.local()

    def new_buffer(self) -> memoryview:
        """Room for any item and a sector more, fit for direct reads."""
        return new_read_buffer(max(self.item_bytes) + 2 * SECTOR_BYTES)

    def has(self, item: Item) -> bool:
        return self._pools[item.pool].find(item.key) >= 0

    def read(self, item: Item, buffer: memoryview) -> bool:
        """As `Holder.read`. It takes no lock, and returns False if the engine has reused the block during the copy."""
        pool = self._pools[item.pool]
        if (block := pool.find(item.key)) < 0:
            return False
        uses = pool.uses[block]
        if pool.find(item.key) != block:
            return False
        self._copy([(outside, inside) for inside, outside in self._parts(item.pool, block, buffer)])
        return pool.uses[block] == uses

    def write(self, pool: int, block: int, buffer: memoryview) -> None:
        """Copy an item from the buffer into a block, which the caller must hold."""
        self._copy(self._parts(pool, block, buffer))

    def _parts(self, pool: int, block: int, buffer: memoryview) -> list[tuple[Tensor, Tensor]]:
        inside = [tensor[:, block] for tensor in self._tensors[pool]]
        octets = torch.frombuffer(buffer, dtype=torch.uint8, count=self.item_bytes[pool])
        outside = octets.split_with_sizes([part.numel() for part in inside])
        return [(part, own.view(part.shape)) for part, own in zip(inside, outside, strict=True)]

    def _copy(self, targets_and_sources: list[tuple[Tensor, Tensor]]) -> None:
        if not hasattr(self._local, "stream"):
            self._local.stream = SideStream(self.device, exclusive=True)  # a shared one may be capturing a graph
        with self._local.stream.current():
            for target, source in targets_and_sources:
                target.copy_(source)
        self._local.stream.finish()
