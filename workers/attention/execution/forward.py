"""A step's forward pass: choosing its micro-batches, and whether it is replayed or run through Python."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moesaic.workers.attention.execution.batch import HostBatch
from moesaic.workers.attention.execution.kv_cache import KvCache
from moesaic.workers.attention.execution.micro_batches import MicroBatchPolicy, Timing
from moesaic.workers.attention.execution.recorded_decode import RecordedDecode
from moesaic.workers.attention.execution.turns import take_turns
from moesaic.workers.attention.scheduling.step import StepPlan
from moesaic.workers.exchange.timeline import Timeline
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.layers.experts_interface import Experts
from moesaic.workers.models.layers.pauses import Pass, finish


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
        on_launch: Callable[[], None] = lambda: None,
    ) -> None:
        """`recorded` has an entry for each of the first micro-batches.

        `on_launch` is called just before the layers run. From then on this thread has little use for the GIL.
        """
        self.decoder = decoder
        self.cache = cache
        self.micro_batches = micro_batches
        self.timeline = timeline or Timeline("")
        self._experts = experts
        self._recorded = recorded
        self._on_launch = on_launch

    def run(self, plan: StepPlan) -> Tensor:
        """The final rows of the positions whose logits the plan wants."""
        self.cache.update(plan)
        batch = HostBatch.of(plan, self.cache.host_tables)
        policy = self.micro_batches
        if isinstance(policy, int):
            return self._run_in_parts(batch, min(policy, batch.size))
        before = self._experts.waits
        started_s = time.perf_counter()
        count = policy.choose(batch.size)
        rows = self._run_in_parts(batch, count)
        after = self._experts.waits
        timing = Timing(
            total_s=time.perf_counter() - started_s,
            waited_s=(after.waited_ns - before.waited_ns) / 1e9,
            experts_s=(after.experts_ns - before.experts_ns) / 1e9,
        )
        policy.record(batch.size, count, timing)
        return rows

    def _run_in_parts(self, batch: HostBatch, count: int) -> Tensor:
        recorded = self._recorded
        if count > 1 and self._experts.is_recordable and not self._experts.is_local:
            if recorded and recorded[0].can_run(batch):
                replay, results = recorded[0].interleave(batch, count)
                self._on_launch()
                replay()
                return torch.cat(results)
            recorded = []  # the replay of one part would not pause to let the others in
        passes = [self._start(part, recorded[index : index + 1]) for index, part in enumerate(batch.cut(count))]
        self._on_launch()
        if count > 1 or (self.timeline.is_on and not self._experts.is_local):
            return torch.cat(take_turns(passes, self.timeline))
        self.timeline.begin()
        rows = finish(passes[0], self.timeline.note_progress)
        self.timeline.end("layers")
        return rows

    def _start(self, batch: HostBatch, recorded: Sequence[RecordedDecode]) -> Pass:
        if recorded and recorded[0].can_run(batch):
            return recorded[0].forward(batch)
        return self.decoder.forward(batch.to_device(self.cache.tables), self.cache.layers, self._experts)
