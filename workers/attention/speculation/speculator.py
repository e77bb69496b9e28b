"""Giving the sequences that decode their drafts, between two steps."""

from collections.abc import Mapping
from typing import Protocol

from moesaic.protos.admin_pb2 import SpeculationStatus
from moesaic.protos.contracts.settings import MAX_DRAFT_TOKENS
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.scheduling.step import Draft, StepOutput, StepPlan
from moesaic.workers.attention.speculation.lengths import choose_lengths
from moesaic.workers.attention.speculation.step_costs import StepCosts


class Drafter(Protocol):
    """A way to guess tokens. Nothing that it does can change an answer."""

    name: str
    runs_model: bool  # if so, it must follow each step before the next begins
    pass_s: float  # the time that it takes for each token of the longest draft

    def follow(self, plan: StepPlan, outputs: StepOutput, step_s: float) -> None:
        """Take note of a step that has run, before it is committed."""

    def chances(self, sequence: Sequence, most_tokens: int) -> list[float]:
        """The chance that a draft's first token is accepted, its first two, and so on. Empty if it has no guess."""

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Make drafts of these lengths, for which the sequences have room in the KV cache."""


class Speculator:
    """Decides who gets a draft, and how long it is. It belongs to the engine's thread."""

    def __init__(self, scheduler: Scheduler, drafter: Drafter, costs: StepCosts, fixed_tokens: int | None) -> None:
        """Without `fixed_tokens`, drafts are as long as is fastest."""
        self.drafter = drafter
        self._scheduler = scheduler
        self._costs = costs
        self._fixed_tokens = fixed_tokens
        self._drafted = 0
        self._accepted = 0
        scheduler.may_promise = not drafter.runs_model

    def measure(self) -> SpeculationStatus:
        return SpeculationStatus(method=self.drafter.name, drafted_tokens=self._drafted, accepted_tokens=self._accepted)

    def follow(self, plan: StepPlan, outputs: StepOutput, step_s: float) -> None:
        drafted = sum(len(draft.tokens) for draft in plan.drafts.values())
        if len(plan.token_ids) == len(plan.chunks) + drafted:  # it has no prefill, whose tokens need no logits
            self._costs.record(len(plan.token_ids), step_s)
        if drafted:
            self._drafted += drafted
            made = [own.tokens for chunk, own in zip(plan.chunks, outputs, strict=True) if chunk[0] in plan.drafts]
            self._accepted += sum(len(tokens[1:]) for tokens in made)
        self.drafter.follow(plan, outputs, step_s)

    def propose(self, sequences: list[Sequence]) -> None:
        """Give drafts to these running sequences, each of which got a token in the last step."""
        scheduler = self._scheduler
        wanted = self._choose_lengths([own for own in sequences if own.next_routes is None])
        # A step that is promised has no drafts.
        scheduler.may_promise = not (wanted or self.drafter.runs_model)
        lengths = {sequence: scheduler.make_room_for_draft(sequence, length) for sequence, length in wanted.items()}
        for sequence, tokens in self.drafter.draft({own: length for own, length in lengths.items() if length}).items():
            sequence.draft = Draft(tuple(tokens))

    def _choose_lengths(self, sequences: list[Sequence]) -> dict[Sequence, int]:
        running = len(self._scheduler.running)
        spare = self._scheduler.max_batch_tokens - running
        if spare <= 0:
            return {}
        most = min(self._fixed_tokens or MAX_DRAFT_TOKENS, spare)
        chances = [self.drafter.chances(own, min(most, own.max_length - own.length - 1)) for own in sequences]
        lengths = list(map(len, chances))
        if any(lengths) and not self._fixed_tokens:
            step_s = self._costs.seconds(running, min(sum(lengths), spare))
            lengths = choose_lengths(chances, running, step_s, self.drafter.pass_s)
        return {sequence: length for sequence, length in zip(sequences, lengths, strict=True) if length}
