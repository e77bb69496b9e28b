"""A helper's side of the rounds: another worker's sequence in this worker's cache."""

import math
from array import array
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.workers.attention.cache.manager import CacheManager
from moesaic.workers.attention.cache.states import NO_STATE, StateRoute
from moesaic.workers.attention.execution.batch import HostBatch
from moesaic.workers.attention.execution.forward import ForwardRunner
from moesaic.workers.attention.scheduling.step import Chunk, StepPlan
from moesaic.workers.attention.splitting.messages import Kind, Mailbox
from moesaic.workers.attention.splitting.pieces import Holding, Pieces, Span, as_bytes
from moesaic.workers.exchange.siblings.channel import Channel, Message
from moesaic.workers.models.decoder import LayerMixing
from moesaic.workers.models.layers.cache_spec import OWN_STATE_SLOTS
from moesaic.workers.models.layers.layer import Cache, TokenMixer

_SEQUENCE_ID = 0  # which is free, since a worker helps only while it has no sequence of its own


class CannotHelpError(Exception):
    """The helper must drop the sequence."""


class RoundIsVoidError(Exception):
    """The owner has given the round up."""


class Guest:
    """Carries out one owner's orders. It takes blocks straight from the pools, and never publishes them.

    Only the caches that keep every token last from round to round. Windows and states come anew with each, so a
    window's blocks can be a ring.
    """

    may_cut = True

    def __init__(
        self,
        forward: ForwardRunner,
        manager: CacheManager,
        pieces: Pieces,
        channel: Channel,
        mailbox: Mailbox,
        must_leave: Callable[[], bool],
    ) -> None:
        self.channel = channel
        self._forward = forward
        self._manager = manager
        self._pieces = pieces
        self._mailbox = mailbox
        self._must_leave = must_leave
        self._held_tokens = 0  # the end of the last order that it has carried out
        self._blocks: list[list[int]] = [[] for _ in manager.layout.groups]
        self._states: list[int] = []
        self._updates = array("i")  # to the tables
        self._round = 0
        self._spans: list[Span] = []  # of each worker in the round, up to this one
        self._holding = Holding(self._blocks)

    def carry_out(self, order: Message, confirm: Callable[[], None]) -> None:
        """Do what one order asks. `confirm` must raise if the experts' results in the last pass are void."""
        self._round, start, *numbers = order.numbers
        if start > self._held_tokens:
            raise CannotHelpError
        if order.kind == Kind.CONTEXT:
            self._store_context(Span(start, numbers[0], has_bounded=False), order.payload)
        elif order.kind == Kind.HEADS:
            self._attend(start, *numbers)
        else:
            self._compute_range(start, numbers, order.payload, confirm)

    def release(self) -> None:
        layout = self._manager.layout
        for group, blocks in enumerate(self._blocks):
            self._manager.pools[layout.pool_of(group)].release(blocks)
        self._manager.pools[-1].release(self._states)

    def mixing(self, is_first: bool, is_last: bool) -> LayerMixing:
        def mix(layer: int, mixer: TokenMixer, rows: Tensor, caches: Sequence[Cache]) -> Tensor:
            for place, span in enumerate(self._spans[:-1]) if is_first else ():
                self._pieces.write([layer], span, self._holding, self._take(layer, place))
            result = mixer.mix(rows, caches)
            if is_last:
                after = self._holding._replace(state=self._states[-1] if self._states else NO_STATE)
                self._send(layer, len(self._spans) - 1, self._pieces.read([layer], self._spans[-1], after))
            return result

        return mix

    def _store_context(self, span: Span, payload: Tensor) -> None:
        self._grow(span.end)
        self._pieces.write(self._pieces.layers, span, Holding(self._blocks), payload)
        self._held_tokens = span.end
        self.channel.send(Message(Kind.DONE, (self._round,)))

    def _attend(self, start: int, end: int, part: int, parts: int) -> None:
        self._grow(end)
        decoder = self._forward.decoder
        cache = self._forward.cache
        plan = self._plan(start, end, array("i", [0]) * (end - start))
        cache.update(plan)
        batch = HostBatch.of(plan, cache.host_tables).to_device(cache.stores)
        for layer, mixer, caches in decoder.separable_mixers(batch, cache.layers):
            decoder.kernels.rest()
            rows = self._take(layer, 0).view(decoder.kernels.dtype).view(end - start, -1)
            self._send(layer, part, as_bytes(mixer.open_heads(rows, caches)(part, parts)))
            self._forward.timeline.note_progress()
        self._held_tokens = end

    def _compute_range(self, held: int, ends: list[int], tokens: Tensor, confirm: Callable[[], None]) -> None:
        self._spans = [Span(held, ends[0], is_context=True), *(Span(*bounds) for bounds in pairwise(ends))]
        own = self._spans[-1]
        self._grow(own.end)
        tables = [self._blocks[0], *(self._ring(group, own) for group in range(1, len(self._blocks)))]
        plan = self._plan(own.start, own.end, array("i", tokens.view(torch.int32).tolist()))
        if self._manager.layout.has_states:
            self._fill_up(self._states, -1, OWN_STATE_SLOTS)
            plan.states[_SEQUENCE_ID] = StateRoute(own.start, own.end, self._states[0], self._states[1], {})
        self._holding = Holding(tables, self._states[0] if self._states else NO_STATE)
        self._forward.sharing = self
        try:
            self._forward.run(plan)
        finally:
            self._forward.sharing = None
        confirm()
        self._held_tokens = own.end
        self.channel.send(Message(Kind.DONE, (self._round,), self._pieces.read_routes(own, self._holding)))

    def _plan(self, start: int, end: int, tokens: "array[int]") -> StepPlan:
        updates, self._updates = self._updates, array("i")
        return StepPlan([Chunk(_SEQUENCE_ID, start, end, end, 0)], tokens, table_updates=updates)

    def _grow(self, length: int) -> None:
        """Make room for so many tokens in the group that keeps them all."""
        blocks = self._blocks[0]
        first = len(blocks)
        self._fill_up(blocks, 0, blocks_for(length))
        self._note_entries(0, blocks, first)

    def _ring(self, group: int, span: Span) -> list[int]:
        """A table for a window's group in which the span, and all that it reads, have blocks of their own."""
        layout = self._manager.layout
        ring = self._blocks[group]
        first = layout.groups[group].first_block_needed(span.start)
        most = max(blocks_for(own.end - own.start) for own in self._spans[1:])
        self._fill_up(ring, layout.pool_of(group), layout.groups[group].window_blocks + most)
        table = (ring * math.ceil(blocks_for(span.end) / len(ring)))[: blocks_for(span.end)]
        self._note_entries(group, table, first)
        return table

    def _note_entries(self, group: int, table: list[int], first: int) -> None:
        for place in range(first, len(table)):
            self._updates.extend((group, _SEQUENCE_ID, place, table[place]))

    def _fill_up(self, blocks: list[int], pool: int, count: int) -> None:
        missing = max(count - len(blocks), 0)
        if missing > self._manager.pools[pool].free:
            raise CannotHelpError
        blocks += self._manager.pools[pool].allocate(missing)

    def _take(self, layer: int, place: int) -> Tensor:
        payload = self._mailbox.take(Kind.DATA, (self._round, layer, place), math.inf, self._must_leave)
        if self._must_leave():
            raise CannotHelpError
        if payload is None:
            raise RoundIsVoidError
        return payload

    def _send(self, layer: int, place: int, payload: Tensor) -> None:
        self.channel.send(Message(Kind.DATA, (self._round, layer, place), payload))
