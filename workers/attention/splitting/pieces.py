"""The part of one sequence's cache that goes to another worker, as bytes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for
from moesaic.workers.attention.cache.states import NO_STATE
from moesaic.workers.attention.execution.kv_cache import KvCache
from moesaic.workers.kernels.memory import upload
from moesaic.workers.models.layers.cache_spec import CacheLayout


class Span(NamedTuple):
    """Some of a sequence's tokens, and which of the caches that they have filled are meant.

    A block at either end may be filled only in part. It goes whole, since the sender has all that comes before it.
    """

    start: int
    end: int
    is_context: bool = False  # whether windows give what the token at `end` reads, in place of the span's own blocks
    has_bounded: bool = True  # whether it has windows and recurrent states, beside the caches that keep every token


class Holding(NamedTuple):
    """Where one sequence lies in a worker's cache."""

    tables: Sequence[Sequence[int]]  # for each group, the block at each place
    state: int = NO_STATE  # the slot of the recurrent states at the span's end


class Pieces:
    """Copies spans out of and into a worker's cache, layer by layer. Only the engine's thread may call it."""

    def __init__(self, cache: KvCache, layout: CacheLayout) -> None:
        self.layers = [layer for layer, places in enumerate(layout.places) if places]
        self._layout = layout
        self._memories = [[own.flatten(1).view(torch.uint8) for own in layer] for layer in cache.layers]
        self._routes = cache.stores.routes
        self.device = cache.tables.device

    def read(self, layers: Iterable[int], span: Span, holding: Holding) -> Tensor:
        parts = list(self._parts(layers, span, holding))
        sizes = [len(blocks) * memory.shape[1] for memory, blocks in parts]
        payload = torch.empty(sum(sizes), dtype=torch.uint8, device=self.device)
        for (memory, blocks), own in zip(parts, payload.split_with_sizes(sizes), strict=True):
            torch.index_select(memory, 0, blocks, out=own.view(len(blocks), memory.shape[1]))
        return payload

    def write(self, layers: Iterable[int], span: Span, holding: Holding, payload: Tensor) -> None:
        parts = list(self._parts(layers, span, holding))
        sizes = [len(blocks) * memory.shape[1] for memory, blocks in parts]
        for (memory, blocks), own in zip(parts, payload.split_with_sizes(sizes), strict=True):
            values = own.view(len(blocks), memory.shape[1])
            if memory.is_cpu:  # torch would copy byte by byte
                memory.numpy()[blocks.numpy()] = values.numpy()
            else:
                memory.index_copy_(0, blocks, values)

    def read_routes(self, span: Span, holding: Holding) -> Tensor:
        """The experts of the span's tokens, if the worker notes those."""
        if self._routes is None:
            return torch.empty(0, dtype=torch.uint8)
        return as_bytes(self._routes.index_select(1, self._slots(span, holding)))

    def write_routes(self, span: Span, holding: Holding, payload: Tensor) -> None:
        if (routes := self._routes) is not None:
            values = payload.view(routes.dtype).view(len(routes), -1, routes.shape[2])
            routes.index_copy_(1, self._slots(span, holding), values)

    def _parts(self, layers: Iterable[int], span: Span, holding: Holding) -> Iterator[tuple[Tensor, Tensor]]:
        """Each of the layers' caches that the span has, with its blocks there."""
        layout = self._layout
        for layer in layers:
            for place, memory in zip(layout.places[layer], self._memories[layer], strict=True):
                group = layout.groups[place.group]
                is_state = layout.has_states and place.pool == len(layout.pools) - 1
                if (is_state or group.window) and not span.has_bounded:
                    continue
                is_tail = group.window and span.is_context
                first = group.first_block_needed(span.end) if is_tail else span.start // BLOCK_TOKENS
                blocks = [holding.state] if is_state else holding.tables[place.group][first : blocks_for(span.end)]
                yield memory, upload(np.array(blocks, np.int64), self.device)

    def _slots(self, span: Span, holding: Holding) -> Tensor:
        places, offsets = np.divmod(np.arange(span.start, span.end), BLOCK_TOKENS)
        return upload(np.array(holding.tables[0], np.int64)[places] * BLOCK_TOKENS + offsets, self.device)


def as_bytes(tensor: Tensor) -> Tensor:
    """A copy, which stays as it is when the kernels use the tensor's memory again."""
    return tensor.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
