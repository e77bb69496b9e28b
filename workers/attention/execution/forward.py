"""A step's forward pass. Its micro-batches take turns: one computes while the others' rows are with the experts."""

import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moesaic.workers.attention.execution.batch import HostBatch
from moesaic.workers.attention.execution.kv_cache import KvCache
from moesaic.workers.attention.execution.micro_batches import MicroBatchPolicy, Timing
from moesaic.workers.attention.execution.recorded_decode import RecordedDecode
from moesaic.workers.attention.scheduling.step import StepPlan
from moesaic.workers.exchange.timeline import Timeline
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.layers.experts_interface import Experts
from moesaic.workers.models.layers.pauses import Pass, Pause, finish


class ForwardRunner:
    """Runs a plan's tokens through all layers, from a recording where one fits."""

    def __init__(
        self,
        decoder: Decoder,
        cache: KvCache,
        experts: Experts,
        recorded: Sequence[RecordedDecode] = (),
        micro_batches: int | MicroBatchPolicy = 1,
        timeline: Timeline | None = None,
    ) -> None:
        """`recorded` has an entry for each of the first micro-batches."""
        self.decoder = decoder
        self.cache = cache
        self.micro_batches = micro_batches
        self.timeline = timeline or Timeline("")
        self._experts = experts
        self._recorded = recorded

    def run(self, plan: StepPlan) -> Tensor:
        """The final rows of the positions whose logits the plan wants."""
        self.cache.update(plan)
        batch = HostBatch.of(plan, self.cache.host_tables)
        policy = self.micro_batches
        if isinstance(policy, int):
            return self._run_parts(batch.cut(policy))
        waits = self._experts.waits
        before = replace(waits)
        started_s = time.perf_counter()
        parts = batch.cut(policy.choose(batch.size))
        rows = self._run_parts(parts)
        timing = Timing(
            total_s=time.perf_counter() - started_s,
            waited_s=(waits.waited_ns - before.waited_ns) / 1e9,
            experts_s=(waits.experts_ns - before.experts_ns) / 1e9,
        )
        policy.record(batch.size, len(parts), timing)
        return rows

    def _run_parts(self, parts: list[HostBatch]) -> Tensor:
        passes = [self._start(index, part) for index, part in enumerate(parts)]
        if len(passes) > 1 or (self.timeline.is_on and not self._experts.is_local):
            return self._take_turns(passes)
        self.timeline.begin()
        rows = finish(passes[0], self.timeline.note_progress)
        self.timeline.end("layers")
        return rows

    def _take_turns(self, passes: list[Pass]) -> Tensor:
        """Run each pass up to its next pause, round after round."""
        rows: dict[int, Tensor] = {}
        pauses: dict[int, Pause] = {}
        while len(rows) < len(passes):
            for index, forward in enumerate(passes):
                if index in rows:
                    continue
                self.timeline.begin(index)
                if index in pauses:
                    pauses[index].wait()
                try:
                    pauses[index] = next(forward)
                except StopIteration as end:
                    rows[index] = end.value
                    continue
                pauses[index].begin()
                self.timeline.end("attention", pauses[index].layer)
        return torch.cat([rows[index] for index in range(len(passes))])

    def _start(self, index: int, batch: HostBatch) -> Pass:
        if index < len(self._recorded) and self._recorded[index].can_run(batch):
            return self._recorded[index].forward(batch)
        return self.decoder.forward(batch.to_device(self.cache.tables), self.cache.layers, self._experts)
