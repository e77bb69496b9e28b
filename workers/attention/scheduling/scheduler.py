"""Decides what each step computes: continuous batching, chunked prefill, prefix reuse and preemption."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for, extend_block_keys, window_reserve
from moesaic.workers.attention.cache.block_pool import BlockPool
from moesaic.workers.attention.cache.sliding_window import Windows
from moesaic.workers.attention.scheduling.sequence import Chunk, Sequence
from moesaic.workers.attention.scheduling.waiting_queue import WaitingQueue

# A scored token of a prompt also goes through the head and a softmax, while the streams in its step wait.
_SCORED_TOKEN_COST = 3
# In one step. A cached prompt takes almost none of the step's tokens, but finding its blocks takes time.
_MAX_ADMITTED_BLOCKS = 1 << 15


@dataclass(frozen=True)
class Plan:
    chunks: list[Chunk]
    preemptions: int


class Scheduler:
    """`running` is in the order of admission, and its first sequence always advances.

    A sequence is admitted only when all before it have their whole need in the step, so just the youngest can be in
    mid-prefill, and a long prompt takes only what decoding leaves of the budget.

    A sequence that is suspected of killing workers has every other step to itself, until it has a token. Only one
    such runs at a time. A sequence that awaits its grammar's mask is computed only up to its last position.
    """

    def __init__(
        self, pool: BlockPool, max_batch_tokens: int, max_running: int, prefix_cache: bool, window: int = 0
    ) -> None:
        self.pool = pool
        self.capacity = pool.total - window_reserve(window)  # for one sequence's tokens, in blocks
        self._window, self._windows = window, Windows(pool, window)
        self.max_batch_tokens = max_batch_tokens
        self.running: list[Sequence] = []
        self.waiting = WaitingQueue()
        self._max_running = max_running
        self._prefix_cache = prefix_cache
        self._is_suspects_turn = False

    def can_ever_fit(self, sequence: Sequence) -> bool:
        return blocks_for(sequence.max_length) <= self.capacity

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that has finished or been cancelled. Not between `plan` and `commit`."""
        (self.running.remove if sequence.blocks else self.waiting.take)(sequence)
        self.waiting.close(sequence)
        self._release(sequence)

    def forget_cache(self) -> None:
        """After a plan that was never committed, whose blocks are published but not filled. Only when it is empty."""
        self.pool = BlockPool(self.pool.total)
        self._windows = Windows(self.pool, self._window)

    def plan(self) -> Plan:
        for sequence in self.running:
            self._windows.slide(sequence)
        preemptions = self._grow_running()
        chunks = self._fill(self._suspects()) if self._is_suspects_turn else []
        self._is_suspects_turn = not chunks
        return Plan(chunks or self._fill(self._unsuspected()) or self._fill(self._suspects()), preemptions)

    def commit(self, chunk: Chunk, token: int | None) -> None:
        """Record that a chunk was computed, with the token that followed if it reached the sequence's end."""
        sequence = chunk.sequence
        sequence.computed = chunk.end
        sequence.next_logits = max(sequence.next_logits, chunk.end)
        if token is not None:
            sequence.output.append(token)
            sequence.is_suspect = False

    def _suspects(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.is_suspect]

    def _unsuspected(self) -> Iterator[Sequence]:
        """The other running sequences, and then as many as are asked for and can be admitted."""
        index = admitted_blocks = 0
        while True:
            if index == len(self.running):
                if admitted_blocks >= _MAX_ADMITTED_BLOCKS or not self._admit_next():
                    return
                admitted_blocks += len(self.running[index].blocks)
            if not self.running[index].is_suspect:
                yield self.running[index]
            index += 1

    def _fill(self, sequences: Iterable[Sequence]) -> list[Chunk]:
        """Share out a step's budget of tokens, in order."""
        chunks = []
        budget = self.max_batch_tokens
        has_streams = any(sequence.output for sequence in self.running)
        for sequence in sequences:
            ready = len(sequence.tokens) - 1 if sequence.awaits_mask else len(sequence.tokens)
            if ready == sequence.computed:
                continue
            cost = _SCORED_TOKEN_COST if has_streams and sequence.next_logits < len(sequence.tokens) - 1 else 1
            end = self._windows.extend(sequence, min(ready, sequence.computed + math.ceil(budget / cost)))
            chunk = Chunk(sequence, sequence.computed, end)
            self._publish(chunk)
            chunks.append(chunk)
            self.waiting.charge(sequence, chunk.end - chunk.start)
            budget -= cost * (chunk.end - chunk.start)
            if budget <= 0:
                break
        return chunks

    def _grow_running(self) -> int:
        """Give each running sequence room for its newest token, at the cost of the youngest if need be."""
        index = preemptions = 0
        while index < len(self.running):
            sequence = self.running[index]
            missing = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
            if self.pool.can_allocate(missing + self._windows.missing(sequence, sequence.computed + 1)):
                sequence.blocks += self.pool.allocate(missing)
                self._windows.extend(sequence, sequence.computed + 1)
                index += 1
            else:
                self._release(self.running[-1])
                self.waiting.put_back(self.running.pop())
                preemptions += 1
        return preemptions

    def _admit_next(self) -> bool:
        if len(self.running) >= self._max_running or not (sequence := self.waiting.first()):
            return False
        if sequence.is_suspect and self._suspects():
            return False
        found = []
        if self._prefix_cache:
            found = self.pool.find(_keys(sequence)[: sequence.next_logits // BLOCK_TOKENS])
        count, in_window = self._windows.find(sequence.block_keys[: len(found)])
        found, missing, tables = found[:count], blocks_for(len(sequence.tokens)) - count, 1 + bool(self._window)
        first_window = window_reserve(self._window) - len(in_window)  # so that its prefill can go on
        # Spare blocks for each running sequence, or the newcomer's prefill would soon be thrown away.
        if not self.pool.can_allocate(missing + first_window + tables * len(self.running), found + in_window):
            return False
        self.pool.allocate(0, in_window)
        sequence.blocks = self.pool.allocate(missing, found)
        sequence.computed = count * BLOCK_TOKENS
        self._windows.adopt(sequence, in_window)
        self.waiting.take(sequence)
        self.running.append(sequence)
        return True

    def _publish(self, chunk: Chunk) -> None:
        """Offer the blocks that a chunk will fill. Later chunks of the same step may use them, because each layer
        stores all of a step's keys and values before it attends.
        """
        if self._prefix_cache:
            sequence = chunk.sequence
            for index in range(chunk.start // BLOCK_TOKENS, chunk.end // BLOCK_TOKENS):
                self.pool.publish(sequence.blocks[index], _keys(sequence)[index])
                self._windows.publish(sequence, index, sequence.block_keys[index])

    def _release(self, sequence: Sequence) -> None:
        self._windows.release(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed = 0


def _keys(sequence: Sequence) -> list[bytes]:
    if not sequence.block_keys:
        sequence.block_keys += sequence.prompt.block_keys
    return extend_block_keys(sequence.block_keys, sequence.tokens, sequence.tenant)
