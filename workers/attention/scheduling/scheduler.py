"""Decides what each step computes: continuous batching, chunked prefill, prefix reuse and preemption."""

import heapq
import math
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for
from moesaic.workers.attention.cache.manager import CacheManager, Hit
from moesaic.workers.attention.cache.states import NO_STATE
from moesaic.workers.attention.scheduling.prompt_images import ChunkImages
from moesaic.workers.attention.scheduling.sequence import NOT_RUNNING, Sequence
from moesaic.workers.attention.scheduling.step import TO_CHOOSE, Chunk, StepPlan
from moesaic.workers.attention.scheduling.waiting_queue import WaitingQueue

# A scored token of a prompt also goes through the head and a softmax, while the streams in its step wait.
_SCORED_TOKEN_COST = 3
# The limit for one step. A cached prompt takes few of the step's tokens, but finding its blocks takes time.
_MAX_ADMITTED_BLOCKS = 1 << 15
# The last tokens of a chat's prompt open the answer, and many templates write them differently in the next turn.
UNSETTLED_TOKENS = 8


class Fetching(Protocol):
    """Something that may set a sequence aside before it is admitted, to get a part of what it needs from elsewhere."""

    def takes(self, sequence: Sequence, keys: list[bytes], hit: Hit) -> bool:
        """Whether it sets this sequence aside. If so, it must call `Scheduler.end_fetch` later."""

    def abandon(self) -> bool:
        """End one fetch that holds blocks, and return whether there was one. It is called before a preemption."""


class Scheduler:
    """Plans steps for the running sequences, and admits waiting ones while there is room.

    `running` is in the order of admission, and its first sequence always advances. A sequence is admitted only when
    all before it have their whole need in the step. So just the youngest can be in mid-prefill, and a long prompt takes
    only what decoding leaves of the budget.

    A sequence that is suspected of killing workers has every other step to itself, until it has a token. Only one
    such runs at a time. A sequence that awaits its grammar's mask is computed only up to its last position.
    """

    def __init__(self, cache: CacheManager, max_batch_tokens: int, max_running: int, prefix_cache: bool) -> None:
        self.cache = cache
        self.max_batch_tokens = max_batch_tokens
        self.running: dict[int, Sequence] = {}  # by id, which is below `max_running`
        self.waiting = WaitingQueue()
        self.fetching: set[Sequence] = set()  # they are neither running nor waiting, but count towards `max_running`
        self.in_pool: set[Sequence] = set()  # those of them that wait for another pool, and do not count
        self.fetchers: list[Fetching] = []  # asked in this order before each admission
        # Asked for a sequence that siblings may share: where its chunk should end, at the latest.
        self.limit_chunk: Callable[[Sequence], int] = lambda sequence: sequence.length
        self.may_promise = True
        self._max_running = max_running
        self._prefix_cache = prefix_cache
        self._freed_ids: list[int] = []  # a heap: low ids keep the runner's tables compact
        self._plan = StepPlan()  # the next one, which collects changes until it has chunks
        self._ahead: dict[Sequence, Chunk] = {}  # the next plan's chunks that `plan_ahead` has made
        self._ending = 0  # how many sequences got no such chunk, since the running step makes their last token
        self._promised: StepPlan | None = None  # set once the next plan is promised to have no other chunks
        self._filling: set[bytes] = set()  # the keys of the blocks that the next plan completes
        self._with_images: dict[int, Sequence] = {}  # the running sequences that have images
        self._is_suspects_turn = False

    @property
    def is_empty(self) -> bool:
        return not (self.running or self.fetching or self.waiting)

    def can_ever_fit(self, sequence: Sequence) -> bool:
        return blocks_for(sequence.max_length) <= self.cache.capacity

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that has finished or been cancelled. Its last chunk, if not committed, is void."""
        if sequence in self.fetching:
            self.fetching.remove(sequence)
            self.in_pool.discard(sequence)
        elif sequence.id == NOT_RUNNING:
            self.waiting.take(sequence)
        else:
            self._stop_running(sequence)
        self.waiting.close(sequence)
        sequence.is_removed = True

    def end_fetch(self, sequence: Sequence) -> None:
        if sequence in self.fetching:
            self.fetching.remove(sequence)
            self.in_pool.discard(sequence)
            self.waiting.put_back(sequence)

    def make_room_for_draft(self, sequence: Sequence, tokens: int) -> int:
        """Returns how many drafted tokens the sequence can have. Slots for states go to new sequences first."""
        if self.cache.layout.has_states and (self.waiting or self.fetching):
            return 0
        return self.cache.allocate_draft(sequence.id, sequence.length, tokens)

    def plan(self) -> StepPlan:
        """The next step. If it has chunks, it must be run before any later one."""
        self._make_room()
        self._filling.clear()
        plan = self._plan
        if self._is_suspects_turn:
            self._fill(self._suspects())
        self._is_suspects_turn = not plan.chunks
        if not plan.chunks:
            ahead = [sequence for sequence, chunk in self._ahead.items() if chunk.end == sequence.length]
            ahead = [sequence for sequence in ahead if self._promised or not sequence.draft]
            plan.chunks += map(self._ahead.pop, ahead)
            plan.token_ids.extend([sequence.output[-1] for sequence in ahead])
            plan.was_promised = bool(self._promised and ahead)
            postponed: list[Sequence] = []
            self._fill(() if plan.was_promised else self._candidates(set(ahead), postponed))
            for sequence in reversed(postponed):
                self.waiting.put_back(sequence)
        self._ahead.clear()
        self._ending = 0
        self._promised = None
        if not plan.chunks:
            self._fill(self._suspects())
        if not plan.chunks:
            return StepPlan()
        plan.table_updates = self.cache.take_updates()
        plan.states = self.cache.route_states(plan.chunks)
        plan.images = self._images()
        self._plan = StepPlan()
        return plan

    def plan_ahead(self, running_plan: StepPlan) -> None:
        """While a step runs, plan the next token of each sequence for which it chooses one.

        `plan` then fills in those tokens, leaves out the sequences that have ended, and adds all other work. So a new
        request still joins the very next step. Calling this is optional.
        """
        if len(self.running) > self.max_batch_tokens or self._suspects():
            return  # not every sequence gets into the next step
        for sequence_id, _, end, _, next_token in running_plan.chunks:
            sequence = self.running[sequence_id]
            is_usual = sequence_id not in running_plan.masks and sequence_id not in running_plan.drafts
            if next_token != TO_CHOOSE or not is_usual or sequence.next_routes is not None:
                continue
            if end + 1 >= sequence.max_length:
                self._ending += 1
                continue
            if end >= sequence.room:
                sequence.room = self.cache.allocate(sequence_id, end + 1, end + 1)
            if end < sequence.room:
                self._ahead[sequence] = Chunk(sequence_id, end, end + 1, end, TO_CHOOSE)
                self.waiting.charge(sequence, 1)

    def promise_next(self) -> StepPlan | None:
        """After `plan_ahead`, promise that the next step has no other chunks, so that a runner can start on them.

        It promises nothing if other work is ready. A request that arrives later waits one step longer. The result's
        tokens are not known yet, and its table updates are in no other plan.
        """
        is_all = len(self._ahead) + self._ending == len(self.running)
        if self.may_promise and not self._promised and self._ahead and is_all and not self._can_admit_next():
            unknown = array("i", [0]) * len(self._ahead)
            self._promised = StepPlan(list(self._ahead.values()), unknown, table_updates=self.cache.take_updates())
            self._promised.states = self.cache.route_states(self._promised.chunks)
            self._promised.images = self._images()
        return self._promised

    def commit(self, chunk: Chunk, tokens: Iterable[int] = ()) -> Sequence:
        """Record that a chunk was computed, and append its new tokens, up to the answer's end. Returns its sequence."""
        sequence = self.running[chunk.sequence_id]
        end = min(chunk.end, sequence.length)
        for token in tokens:
            end = min(chunk.end, sequence.length)  # which leaves out what was rejected of a draft
            sequence.append(token)
            if sequence.finish_reason:
                break
        sequence.computed = end
        sequence.next_logits = max(sequence.next_logits, end)
        if sequence.next_routes is not None:
            sequence.next_routes = max(sequence.next_routes, end)
        self.cache.commit(sequence.id, chunk.start, end, self._keys(sequence))
        return sequence

    def adopt(self, sequence: Sequence, end: int, fill: Callable[[int], None]) -> bool:
        """Between two steps, take positions up to `end` that another worker has computed, if there is room.

        `fill` must write them to the sequence's blocks, and any recurrent states to the slot that it is given.
        """
        start = sequence.computed
        sequence.room = self.cache.allocate(sequence.id, sequence.length, end)
        if sequence.room < end:
            return False
        routes = self.cache.route_states([(sequence.id, start, end)])
        fill(routes[sequence.id].last if routes else NO_STATE)
        sequence.computed = end
        self.cache.commit(sequence.id, start, end, self._keys(sequence))
        self.waiting.charge(sequence, end - start)
        return True

    @property
    def _places_taken(self) -> int:
        return len(self.running) + len(self.fetching) - len(self.in_pool)

    def _can_admit_next(self) -> bool:
        sequence = self.waiting.first()
        if not sequence or self._places_taken >= self._max_running:
            return False
        return self.cache.can_admit(self.cache.longest_hit(self._reusable_keys(sequence)), sequence.length)

    def _images(self) -> dict[int, ChunkImages]:
        return {own.id: ChunkImages(own.prompt.images, own.prompt.image_rows) for own in self._with_images.values()}

    def _suspects(self) -> list[Sequence]:
        return [sequence for sequence in self.running.values() if sequence.is_suspect]

    def _fill(self, sequences: Iterable[Sequence]) -> None:
        """Share out a step's budget of tokens, in order."""
        budget = self.max_batch_tokens - len(self._plan.token_ids)
        if budget <= 0:
            return
        has_streams = any(sequence.output for sequence in self.running.values())
        has_waiting = bool(self.waiting)
        spare = self.max_batch_tokens - len(self.running)  # for drafts, once every running sequence has a token
        for sequence in sequences:
            start = sequence.computed
            end = sequence.length - 1 if sequence.awaits_mask else sequence.length
            if start == end:
                continue
            cost = _SCORED_TOKEN_COST if has_streams and sequence.next_logits < sequence.length - 1 else 1
            if cost * (end - start) > budget:
                end = start + math.ceil(budget / cost)
            if sequence.split and end > start + 1:
                end = min(end, self.limit_chunk(sequence))
            if end > sequence.room:
                sequence.room = self.cache.allocate(sequence.id, sequence.length, end)
                end = min(end, sequence.room)
            sequence.add_chunk(self._plan, end)
            if has_waiting and start // BLOCK_TOKENS < end // BLOCK_TOKENS:
                self._filling.update(self._keys(sequence)[start // BLOCK_TOKENS : end // BLOCK_TOKENS])
            drafted = 0
            if sequence.draft and end == sequence.length and (most := min(spare, budget - 1)) > 0:
                drafted = sequence.add_draft(self._plan, most)
                spare -= drafted
            self.waiting.charge(sequence, end - start + drafted)
            budget -= cost * (end - start) + drafted
            if budget <= 0:
                break

    def _make_room(self) -> None:
        """Give each running sequence room for its next token, and preempt the youngest if need be."""
        for sequence in [sequence for sequence in self.running.values() if sequence.length > sequence.room]:
            while sequence.id != NOT_RUNNING:
                sequence.room = self.cache.allocate(sequence.id, sequence.length, sequence.computed + 1)
                if sequence.room > sequence.computed:
                    break
                if any(fetcher.abandon() for fetcher in reversed(self.fetchers)):
                    continue
                youngest = next(reversed(self.running.values()))
                self._stop_running(youngest)
                self.waiting.put_back(youngest)
                self._plan.preemptions += 1

    def _candidates(self, planned: set[Sequence], postponed: list[Sequence]) -> Iterator[Sequence]:
        """The running sequences that are neither planned nor suspected, then as many new ones as can be admitted.

        A waiting sequence whose next block this step computes for another, as among the answers to one prompt, goes to
        `postponed`. One step later it finds that block in the cache.
        """
        yield from [own for own in self.running.values() if not own.is_suspect and own not in planned]
        searched_blocks = 0
        while searched_blocks < _MAX_ADMITTED_BLOCKS:
            is_full = self._places_taken + len(postponed) >= self._max_running
            sequence = None if is_full else self.waiting.first()
            if not sequence or (sequence.is_suspect and self._suspects()):
                return
            keys = self._reusable_keys(sequence)
            hit = self.cache.longest_hit(keys)
            searched_blocks += blocks_for(sequence.length)
            if hit.shared < len(keys) and keys[hit.shared] in self._filling:
                self.waiting.take(sequence)
                postponed.append(sequence)
            elif not self.cache.can_admit(hit, sequence.length):
                return
            elif any(fetcher.takes(sequence, keys, hit) for fetcher in self.fetchers):
                self.waiting.take(sequence)
                self.fetching.add(sequence)
            else:
                self._start_running(sequence, hit)
                if not sequence.is_suspect:
                    yield sequence

    def _keys(self, sequence: Sequence) -> list[bytes]:
        return sequence.block_keys() if self._prefix_cache else []

    def _reusable_keys(self, sequence: Sequence) -> list[bytes]:
        return self._keys(sequence)[: sequence.next_logits // BLOCK_TOKENS]

    def _start_running(self, sequence: Sequence, hit: Hit) -> None:
        self.waiting.take(sequence)
        sequence.id = heapq.heappop(self._freed_ids) if self._freed_ids else len(self.running)
        self.running[sequence.id] = sequence
        if sequence.prompt.images:
            self._with_images[sequence.id] = sequence
        sequence.introduce(self._plan)
        # Recurrent states are worth a snapshot where another prompt has branched off, and where the next turn will.
        prompt_end = (sequence.prompt_length - UNSETTLED_TOKENS) // BLOCK_TOKENS
        snapshots = {hit.shared * BLOCK_TOKENS, prompt_end * BLOCK_TOKENS}
        self.cache.admit(sequence.id, hit, snapshots if self._prefix_cache else None)
        sequence.computed = hit.length * BLOCK_TOKENS
        sequence.room = self.cache.allocate(sequence.id, sequence.length, sequence.computed)

    def _stop_running(self, sequence: Sequence) -> None:
        self._ahead.pop(sequence, None)
        self.cache.release(sequence.id)
        self._plan.sequences[sequence.id] = None
        del self.running[sequence.id]
        self._with_images.pop(sequence.id, None)
        heapq.heappush(self._freed_ids, sequence.id)
        sequence.id = NOT_RUNNING
        sequence.computed = 0
        sequence.room = 0
        sequence.draft = None
        sequence.fetches = 0
