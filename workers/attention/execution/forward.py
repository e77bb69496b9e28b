"""A step's forward pass: choosing its micro-batches, and whether it is replayed or run through Python."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from moesaic.workers.attention.execution.batch import HostBatch
from moesaic.workers.attention.execution.cuda_graphs import StepGraphs
from moesaic.workers.attention.execution.kv_cache import KvCache
from moesaic.workers.attention.execution.micro_batches import MicroBatchPolicy, Timing
from moesaic.workers.attention.execution.recorded_decode import RecordedDecode
from moesaic.workers.attention.execution.turns import take_turns
from moesaic.workers.attention.scheduling.step import StepPlan
from moesaic.workers.exchange.timeline import Timeline
from moesaic.workers.kernels.streams import Mark
from moesaic.workers.models.decoder import Decoder, LayerMixing
from moesaic.workers.models.services.experts_interface import Experts
from moesaic.workers.models.services.pauses import Pass, finish


class Sharing(Protocol):
    """What a pass exchanges with other attention workers at each mixer."""

    may_cut: bool  # into micro-batches

    def mixing(self, is_first: bool, is_last: bool) -> LayerMixing:
        """How one micro-batch runs its mixers, given whether it is the first of its step, and whether the last."""


class ForwardRunner:
    """Runs a plan's tokens through all layers, from a recording where one fits."""

    def __init__(
        self,
        decoder: Decoder,
        cache: KvCache,
        experts: Experts,
        recorded: RecordedDecode | StepGraphs | None = None,
        micro_batches: int | MicroBatchPolicy = 1,
        timeline: Timeline | None = None,
        on_launch: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_launch` is called just before the layers run. From then on this thread has little use for the GIL."""
        self.decoder = decoder
        self.cache = cache
        self.experts = experts
        self.micro_batches = micro_batches
        self.timeline = timeline or Timeline("")
        self.sharing: Sharing | None = None  # for the step that is being run
        self.may_run_ahead = True
        self._recorded = recorded if isinstance(recorded, RecordedDecode) else None
        self._graphs = recorded if isinstance(recorded, StepGraphs) else None
        self._on_launch = on_launch
        self._untimed: deque[tuple[int, int, Mark, Mark]] = deque()  # each step's tokens, parts, start and end

    def can_run_ahead(self, tokens: int) -> bool:
        """Whether a step of that size runs from graphs, so that `launch` returns at once, and can take `token_ids`."""
        if self.decoder.spec.cache.has_states and self.experts.waits_on_device:
            return False  # the last step may yet prove void, and the next would overwrite the states that it needs
        has_graphs = self._graphs is not None and self._graphs.can_run(tokens)
        return has_graphs and self.may_run_ahead and not self.timeline.is_on

    def run(self, plan: StepPlan) -> Tensor:
        """The final rows of the positions whose logits the plan wants."""
        return self.launch(plan)()

    def launch(self, plan: StepPlan, token_ids: Tensor | None = None) -> Callable[[], Tensor]:
        """Begin `run`, and return the rest of it. `token_ids`, on the device, replace the plan's own."""
        self.cache.update(plan)
        layout = self.decoder.spec.cache
        batch = HostBatch.of(plan, self.cache.host_tables, layout.has_states, layout.has_lags)
        policy = self.micro_batches
        if sharing := self.sharing:  # its time depends on the siblings, so the policy learns nothing from it
            count = policy if isinstance(policy, int) else policy.choose(batch.size)
            return partial(self._run_shared, batch.cut(count if sharing.may_cut else 1), sharing)
        if isinstance(policy, int):
            return self._launch_parts(batch, min(policy, batch.size), token_ids)
        if self.experts.waits_on_device:
            return self._launch_timed_on_device(batch, policy, token_ids)
        count = policy.choose(batch.size)
        return partial(self._finish_timed, self._launch_parts(batch, count, token_ids), policy, batch.size, count)

    def resume(self, plan: StepPlan, rest: Callable[[], Tensor]) -> Tensor:
        """In place of `run`, for a plan whose promise was launched ahead. It gives the promise's rows."""
        self._on_launch()
        rows = rest()
        self.cache.update(plan)  # only now, since the promise still has the sequences that have ended
        return rows

    def _finish_timed(self, rest: Callable[[], Tensor], policy: MicroBatchPolicy, tokens: int, count: int) -> Tensor:
        before = self.experts.waits
        started_s = time.perf_counter()
        rows = rest()
        after = self.experts.waits
        timing = Timing(
            total_s=time.perf_counter() - started_s,
            waited_s=(after.waited_ns - before.waited_ns) / 1e9,
            experts_s=(after.experts_ns - before.experts_ns) / 1e9,
        )
        policy.record(tokens, count, timing)
        return rows

    def _launch_timed_on_device(
        self, batch: HostBatch, policy: MicroBatchPolicy, token_ids: Tensor | None
    ) -> Callable[[], Tensor]:
        """Launch a step that the device times. The policy gets that time once the device has finished the step."""
        while self._untimed and self._untimed[0][-1].is_reached:
            tokens, count, start, end = self._untimed.popleft()
            policy.record(tokens, count, Timing(end.seconds_since(start), waited_s=None))
        count = policy.choose(batch.size)
        start = Mark(self.decoder.kernels.device)
        rest = self._launch_parts(batch, count, token_ids)

        def finish_marked() -> Tensor:
            rows = rest()
            self._untimed.append((batch.size, count, start, Mark(self.decoder.kernels.device)))
            return rows

        return finish_marked

    def _launch_parts(self, batch: HostBatch, count: int, token_ids: Tensor | None) -> Callable[[], Tensor]:
        if self._graphs and self._graphs.can_run(batch.size) and not batch.images:
            return self._graphs.launch(batch, count, self.timeline, self._on_launch, token_ids)
        return partial(self._run_in_parts, batch, count)

    def _run_in_parts(self, batch: HostBatch, count: int) -> Tensor:
        recorded = self._recorded
        if count > 1 and self.experts.is_recordable and not self.experts.is_local:
            if recorded and recorded.can_run(batch) and not self.decoder.has_pauses:
                replay, results = recorded.interleave(batch, count)
                self._on_launch()
                replay()
                return torch.cat(results)
            recorded = None  # a replay of one micro-batch would not pause for the others' turns
        parts = enumerate(batch.cut(count))
        return self._run_passes([self._start(part, None if index else recorded) for index, part in parts])

    def _run_shared(self, parts: list[HostBatch], sharing: Sharing) -> Tensor:
        mixings = [sharing.mixing(part is parts[0], part is parts[-1]) for part in parts]
        return self._run_passes([self._start(part, None, own) for part, own in zip(parts, mixings, strict=True)])

    def _run_passes(self, passes: list[Pass]) -> Tensor:
        self._on_launch()
        if len(passes) > 1 or (self.timeline.is_on and not self.experts.is_local):
            return torch.cat(take_turns(passes, self.timeline))
        self.timeline.begin()
        rows = finish(passes[0], self.timeline.note_progress)
        self.timeline.end("layers")
        return rows

    def _start(self, batch: HostBatch, recorded: RecordedDecode | None, mixing: LayerMixing | None = None) -> Pass:
        if recorded and recorded.can_run(batch):
            return recorded.forward(batch)
        return self.decoder.forward(batch.to_device(self.cache.stores), self.cache.layers, self.experts, mixing)
