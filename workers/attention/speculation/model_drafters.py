"""Drafts from a small model, or from the checkpoint's prediction layer.

Either keeps its keys and values in further tensors of the main model's blocks. So it shares their tables, their prefix
cache and their tiers.
"""

import time
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from moesaic.workers.attention.execution.forward import ForwardRunner
from moesaic.workers.attention.execution.runner import LOGIT_ROWS, ModelRunner
from moesaic.workers.attention.sampling.rules import Query
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.scheduling.step import TO_CHOOSE, Chunk, StepOutput, StepPlan
from moesaic.workers.kernels.memory import upload
from moesaic.workers.kernels.streams import Mark
from moesaic.workers.models.prediction import PredictionDecoder

_FIRST_CHANCE = 0.7  # that a drafted token is accepted, once those before it are
_FIRST_WEIGHT = 3  # that first chance counts as this many guesses
_DECAY = 0.95  # of a sequence's record in each step, so that one which gets no drafts is tried again
_LEAST_CHANCE = 0.05
_SMOOTHING = 0.2


@dataclass
class _Record:
    """What a drafter knows of one sequence."""

    right: float = 0.0
    guesses: float = 0.0
    fed: tuple[int, ...] = ()  # a small model has the keys and values of these tokens after the committed ones
    row: Tensor | None = None  # a prediction layer's result for the sequence's last token


class _Kept(NamedTuple):
    """The part of a chunk that will be committed."""

    sequence: Sequence
    start: int
    tokens: "array[int]"  # from `start` on, and the one after the last, or 0 if the sequence has failed
    first_row: int  # in the step


class _ModelDrafter:
    """What both have in common. A draft is sampled with the very numbers that the real tokens will be, so it is often
    right at a high temperature too.
    """

    runs_model = True

    def __init__(self, scheduler: Scheduler, main: ModelRunner, forward: ForwardRunner) -> None:
        self.pass_s = 0.0
        self._scheduler = scheduler
        self._main = main
        self._forward = forward
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()

    @torch.inference_mode()
    def follow(self, plan: StepPlan, outputs: StepOutput, step_s: float) -> None:
        kept = []
        first_row = 0
        for chunk, output in zip(plan.chunks, outputs, strict=True):
            sequence = self._scheduler.running[chunk.sequence_id]
            record = self._records.setdefault(sequence, _Record())
            record.right *= _DECAY
            record.guesses *= _DECAY
            if draft := plan.drafts.get(sequence.id):
                record.right += len(output.tokens[1:])
                record.guesses += min(len(output.tokens), len(draft.tokens))
            if sequence.id in plan.sequences:  # it has new blocks
                record.fed = ()
            following = [token.token_id for token in output.tokens] or [max(chunk.next_token, 0)]
            tokens = sequence.tokens(chunk.start, min(chunk.end, sequence.length)) + array("i", following)
            kept.append(_Kept(sequence, chunk.start, tokens, first_row))
            first_row += chunk.end - chunk.start
        self._catch_up(kept)
        Mark(self._forward.decoder.kernels.device).wait()  # before any tier copies these blocks

    def chances(self, sequence: Sequence, most_tokens: int) -> list[float]:
        record = self._records[sequence]
        chance = (record.right + _FIRST_WEIGHT * _FIRST_CHANCE) / (record.guesses + _FIRST_WEIGHT)
        return [chance**depth for depth in range(1, most_tokens + 1) if chance**depth >= _LEAST_CHANCE or depth == 1]

    @torch.inference_mode()
    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in lengths}
        if not drafts:
            self.pass_s *= _DECAY  # or one slow pass could rule drafts out for good
            return drafts
        self._main.forward.cache.update(StepPlan(table_updates=self._scheduler.cache.take_updates()))
        started_s = time.perf_counter()
        passes = max(lengths.values())
        for depth in range(passes):
            going_on = {sequence: tokens for sequence, tokens in drafts.items() if depth < lengths[sequence]}
            for tokens, token in zip(going_on.values(), self._sample(self._next_rows(going_on), going_on), strict=True):
                tokens.append(token)
        self.pass_s += _SMOOTHING * ((time.perf_counter() - started_s) / passes - self.pass_s)
        return drafts

    def _catch_up(self, kept: list[_Kept]) -> None:
        """Compute the keys and values that go with a step's."""
        raise NotImplementedError

    def _next_rows(self, drafts: Mapping[Sequence, list[int]]) -> Tensor:
        """For each sequence, the final row whose logits choose the next token of its draft."""
        raise NotImplementedError

    def _run(self, chunks: list[tuple[Sequence, int, "array[int] | list[int]"]]) -> Tensor:
        """Compute these tokens from these positions on. Returns the final row of each chunk's last."""
        plan = StepPlan()
        vocab_size = self._forward.decoder.spec.vocab_size  # it may be padded less than the main model's
        for sequence, start, tokens in chunks:
            plan.chunks.append(Chunk(sequence.id, start, start + len(tokens), start + len(tokens) - 1, TO_CHOOSE))
            plan.token_ids.extend(token if token < vocab_size else 0 for token in tokens)
        return self._forward.run(plan)

    def _sample(self, rows: Tensor, drafts: Mapping[Sequence, list[int]]) -> list[int]:
        queries = [
            Query(
                own.id,
                own.prompt,
                own.choice,
                own.length - 1 + len(tokens),
                drafted=(own.output[-1], *tokens),
                is_guess=True,
            )
            for own, tokens in drafts.items()
        ]
        vocab_size = self._main.forward.decoder.spec.vocab_size
        entries = []
        for start in range(0, len(queries), LOGIT_ROWS):
            logits = self._forward.decoder.logits(rows[start : start + LOGIT_ROWS])
            logits = torch.nn.functional.pad(logits, (0, vocab_size - logits.shape[1]), value=torch.finfo().min / 2)
            entries += self._main.sampler(logits, queries[start : start + LOGIT_ROWS], self._main.penalties)
        return [entry.token_id if entry else 0 for entry in entries]


class SmallModelDrafter(_ModelDrafter):
    """A `Drafter` that runs a second model over every token."""

    name = "draft"

    def _catch_up(self, kept: list[_Kept]) -> None:
        chunks = []
        for sequence, start, tokens, _ in kept:
            record = self._records[sequence]
            known = min(len(record.fed), len(tokens) - 1)  # those that were accepted
            record.fed = ()
            if known < len(tokens) - 1:
                chunks.append((sequence, start + known, tokens[known:-1]))
        if chunks:
            self._run(list(chunks))

    def _next_rows(self, drafts: Mapping[Sequence, list[int]]) -> Tensor:
        for sequence, tokens in drafts.items():
            self._records[sequence].fed = (sequence.output[-1], *tokens)
        return self._run([(own, own.length - 1 + len(drafts[own]), [self._records[own].fed[-1]]) for own in drafts])


class PredictionDrafter(_ModelDrafter):
    """A `Drafter` that gives the prediction layer each position's final row, together with the token after it.

    So a block's last entry depends on a token beyond the block. If a prompt that shares the block goes on differently,
    that one entry is stale, which can only make a draft a little worse.
    """

    name = "mtp"

    def __init__(self, scheduler: Scheduler, main: ModelRunner, forward: ForwardRunner) -> None:
        super().__init__(scheduler, main, forward)
        assert isinstance(forward.decoder, PredictionDecoder)
        self._decoder = forward.decoder
        main.keeps_rows = True

    def _catch_up(self, kept: list[_Kept]) -> None:
        rows = self._main.kept_rows
        wanted = np.concatenate([np.arange(own.first_row, own.first_row + len(own.tokens) - 1) for own in kept])
        self._decoder.take_rows(rows.index_select(0, upload(wanted, rows.device)))
        self._keep(
            [own.sequence for own in kept], self._run([(own.sequence, own.start, own.tokens[1:]) for own in kept])
        )

    def _next_rows(self, drafts: Mapping[Sequence, list[int]]) -> Tensor:
        rows = torch.stack([row for own in drafts if (row := self._records[own].row) is not None])
        if not any(drafts.values()):
            return rows
        self._decoder.take_rows(rows)
        rows = self._run([(own, own.length - 2 + len(tokens), tokens[-1:]) for own, tokens in drafts.items()])
        self._keep(list(drafts), rows)
        return rows

    def _keep(self, sequences: list[Sequence], rows: Tensor) -> None:
        for sequence, row in zip(sequences, rows.clone(), strict=True):  # a recording would overwrite them
            self._records[sequence].row = row
