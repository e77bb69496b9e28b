"""Deciding at each step whether siblings take part, and how many."""

import math
import time
from weakref import WeakKeyDictionary

from moesaic.protos.admin_pb2 import SplitStatus
from moesaic.workers.attention.execution.runner import ModelRunner
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.sequence import NOT_RUNNING, Sequence
from moesaic.workers.attention.scheduling.step import Chunk, StepOutput, StepPlan
from moesaic.workers.attention.splitting.head_round import HeadRound
from moesaic.workers.attention.splitting.payoff import Payoff
from moesaic.workers.attention.splitting.pieces import Holding, Pieces
from moesaic.workers.attention.splitting.team import Team
from moesaic.workers.attention.splitting.token_round import TokenRound, shareable_end
from moesaic.workers.exchange.protocol.terms import LinkEnd

_LEAST_RANGE_TOKENS = 64  # a shorter range takes about as long, since reading the weights then sets the time


class Splitter:
    """A `Runner` that shares steps with the helpers that the router has named. It belongs to the engine's thread."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler, end: LinkEnd, most_workers: int) -> None:
        self.counts = SplitStatus()
        self._runner = runner
        self._scheduler = scheduler
        spec = runner.forward.decoder.spec
        is_reference = runner.forward.decoder.kernels.name.startswith("reference")
        # torch's own products round differently when they have fewer rows.
        self._separable_heads = 1 if is_reference else spec.separable_heads
        self._separable = {index for index, own in enumerate(spec.layers) if own.mixer and own.mixer.separable_heads}
        self._pieces = Pieces(runner.forward.cache, spec.cache)
        self._team = Team(end, self._pieces, most_workers, scheduler.max_batch_tokens)
        self._least_range = min(_LEAST_RANGE_TOKENS, scheduler.max_batch_tokens)
        self._payoffs: WeakKeyDictionary[Sequence, Payoff] = WeakKeyDictionary()
        self._plan: StepPlan | None = None  # of the step that is under way
        self._round: TokenRound | HeadRound | None = None
        scheduler.limit_chunk = self._even_chunk_end

    def run(self, plan: StepPlan) -> StepOutput:
        """Run a step, with helpers if that pays. A repeated step runs alone, since it may have sent void results."""
        if self._round:
            self._round.void()
        lone = self._lone_decoder(plan)
        self._round = None if plan is self._plan else self._begin_tokens(plan) or self._begin_heads(plan, lone)
        self._plan = plan
        forward = self._runner.forward
        forward.sharing = self._round
        forward.may_run_ahead = not (lone and self._payoffs[lone].is_worth_trying(lone.length))
        started_s = time.monotonic()
        try:
            outputs = self._runner.run(plan)
        finally:
            forward.sharing = None
        if lone:
            self._payoffs[lone].record(
                lone.length, len(plan.token_ids), time.monotonic() - started_s, bool(self._round)
            )
        return outputs

    def after_step(self) -> None:
        sequence = self._team.sequence
        is_running = sequence is not None and sequence.id != NOT_RUNNING
        if self._round and is_running:
            self._round.finish(self.counts)
        elif self._round:
            self._round.void()
        self._round = self._plan = None
        if sequence and not (is_running and (self._has_ranges(sequence) or self._may_need_heads(sequence))):
            self._team.disband()

    def close(self) -> None:
        self._team.close()

    def _has_ranges(self, sequence: Sequence) -> bool:
        """Whether enough of its prompt is left to share."""
        is_long = shareable_end(sequence) - sequence.computed >= 2 * self._least_range
        return is_long and sequence.split is not None and sequence.split.by_tokens > 1

    def _may_need_heads(self, sequence: Sequence) -> bool:
        return sequence.split is not None and min(sequence.split.by_heads, self._separable_heads) > 1

    def _may_share_prompt(self, sequence: Sequence) -> bool:
        shared = self._team.sequence
        is_taken = shared and shared is not sequence and shared.id != NOT_RUNNING and self._has_ranges(shared)
        return self._has_ranges(sequence) and not is_taken

    def _even_chunk_end(self, sequence: Sequence) -> int:
        """As `Scheduler.limit_chunk`. All workers get equal ranges, in as few rounds as the step's budget allows."""
        if not (sequence.split and self._may_share_prompt(sequence)):
            return sequence.length
        workers = 1 + len(self._team.free_helpers(sequence, sequence.split.by_tokens))
        left = shareable_end(sequence) - sequence.computed
        ranges = workers * math.ceil(left / (workers * self._scheduler.max_batch_tokens))
        return sequence.computed + max(math.ceil(left / ranges), self._least_range) if workers > 1 else sequence.length

    def _begin_tokens(self, plan: StepPlan) -> TokenRound | None:
        sequence = self._team.sequence
        if not (sequence and sequence.split and sequence.id != NOT_RUNNING and self._has_ranges(sequence)):
            return None
        chunk = next((own for own in plan.chunks if own.sequence_id == sequence.id), None)
        if not chunk or chunk.end >= shareable_end(sequence):
            return None
        until_s = time.monotonic() + self._team.grace_s
        helpers = self._team.free_helpers(sequence, sequence.split.by_tokens)
        for helper in helpers:
            if helper.has_only_heads:  # the sequence has been preempted
                helper.held_tokens = 0
                helper.has_only_heads = False
        ready = [own for own in helpers if self._team.catch_up(own, chunk.start, self._holding(chunk), until_s)]
        return TokenRound(self._team, ready, self._scheduler, self._pieces, plan, chunk) if ready else None

    def _lone_decoder(self, plan: StepPlan) -> Sequence | None:
        """The sequence that could be split by heads. In a larger batch, the others would wait for its helpers."""
        if len(self._scheduler.running) > 1 or not plan.chunks:
            return None
        [chunk] = plan.chunks
        sequence = self._scheduler.running[chunk.sequence_id]
        if not (self._may_need_heads(sequence) and sequence.output and chunk.start == sequence.length - 1):
            return None
        self._payoffs.setdefault(sequence, Payoff())
        return sequence

    def _begin_heads(self, plan: StepPlan, sequence: Sequence | None) -> HeadRound | None:
        if not (sequence and sequence.split and self._payoffs[sequence].is_worth_trying(sequence.length)):
            return None
        if plan.was_promised:  # its layers may be running already
            return None
        [chunk] = plan.chunks
        helpers = self._team.free_helpers(sequence, sequence.split.by_heads)
        ready = [own for own in helpers if self._team.catch_up(own, chunk.start, self._holding(chunk), until_s=0)]
        parts = next(own for own in range(len(ready) + 1, 0, -1) if not self._separable_heads % own)
        for helper in ready[: parts - 1]:
            if helper.held_tokens < chunk.start:
                self._team.send_context(helper, chunk.start, self._holding(chunk))
        return HeadRound(self._team, ready[: parts - 1], self._separable, sequence, chunk) if parts > 1 else None

    def _holding(self, chunk: Chunk) -> Holding:
        return Holding(self._scheduler.cache.blocks_of(chunk.sequence_id))
