"""Keeping a GPU busy between steps, by launching the next step's layers before this step's tokens are read."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moesaic.protos.inference_pb2 import TokenLogprob
from moesaic.workers.attention.execution.forward import ForwardRunner
from moesaic.workers.attention.execution.runner import ModelRunner
from moesaic.workers.attention.sampling import gpu
from moesaic.workers.attention.sampling.rules import Query
from moesaic.workers.attention.scheduling.step import StepPlan
from moesaic.workers.kernels.memory import CPU, upload
from moesaic.workers.kernels.streams import Mark


class _Launched(NamedTuple):
    """The forward pass of a step that was promised."""

    row_of: dict[int, int]  # by sequence id
    rest: Callable[[], Tensor]
    changes: int  # `Experts.changes` when it was launched


class RunAheadRunner(ModelRunner):
    """A `ModelRunner` that samples on the device, and passes the chosen tokens to the next step there.

    While that step's layers run, the host reads the tokens, reports them and makes the real plan. Sampling waits for
    that plan, so penalties and stop tokens need no guess. A sequence that has ended has had one row computed in vain.
    Where the host drives the exchanges, what runs meanwhile is each micro-batch's work up to its first exchange.
    """

    def __init__(self, forward: ForwardRunner) -> None:
        super().__init__(forward, gpu.sample_on_device)
        self.promise_next: Callable[[], StepPlan | None] = lambda: None  # as `Scheduler.promise_next`
        self._launched: _Launched | None = None

    def _final_rows(self, plan: StepPlan) -> Tensor:
        launched, self._launched = self._launched, None
        if not (launched and plan.was_promised and launched.changes == self.forward.experts.changes):
            return self.forward.run(plan)
        rows = self.forward.resume(plan, launched.rest)
        wanted = np.array([launched.row_of[chunk.sequence_id] for chunk in plan.chunks])
        return rows.index_select(0, upload(wanted, rows.device))

    def _sample(self, rows: Tensor, queries: list[Query]) -> list[TokenLogprob | None]:
        results = [gpu.score(logits, part, self.penalties) for logits, part in self._logits(rows, queries)]
        copies = [result.to(CPU, non_blocking=True) for result in results]
        step_ended = Mark(rows.device)
        choices = {query.sequence_id: row for row, query in enumerate(queries) if query.chooses}
        if choices and self.forward.can_run_ahead(len(choices)) and (plan := self.promise_next()):
            sequence_ids = [chunk.sequence_id for chunk in plan.chunks]
            chosen = upload(np.array([choices[own] for own in sequence_ids]), rows.device)
            token_ids = torch.cat([gpu.tokens_of(result) for result in results]).index_select(0, chosen)
            row_of = {own: row for row, own in enumerate(sequence_ids)}
            self._launched = _Launched(row_of, self.forward.launch(plan, token_ids), self.forward.experts.changes)
        step_ended.wait()
        return list(map(gpu.entry_of, queries, [row for copy in copies for row in copy.tolist()]))
