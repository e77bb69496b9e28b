"""A step's forward pass: its micro-batches take turns, layer by layer."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from moesaic.workers.attention.execution.batch import HostBatch
from moesaic.workers.attention.execution.micro_batches import MicroBatchPolicy, Timing, cut
from moesaic.workers.attention.execution.recorded_decode import RecordedDecode
from moesaic.workers.attention.scheduling.sequence import Chunk
from moesaic.workers.exchange.timeline import Timeline
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.layers.experts_interface import Experts, Waits
from moesaic.workers.models.layers.pauses import Pass, Pause, finish


class Pipeline:
    def __init__(
        self,
        decoder: Decoder,
        cache: list[Tensor],
        experts: Experts,
        recorded: Sequence[RecordedDecode] = (),
        micro_batches: int | MicroBatchPolicy = 1,
        timeline: Timeline | None = None,
    ) -> None:
        """`recorded` has an entry for each of the first micro-batches."""
        self.decoder = decoder
        self.micro_batches = micro_batches
        self.timeline = timeline or Timeline("")
        self._cache = cache
        self._experts = experts
        self._recorded = recorded

    def forward(self, chunks: list[Chunk]) -> Tensor:
        """The final rows of the chunks' logit positions."""
        if isinstance(policy := self.micro_batches, int):
            return self._run(cut(chunks, policy))
        tokens, waits = sum(chunk.end - chunk.start for chunk in chunks), self._experts.waits
        before, started_s = Waits(waits.waited_ns, waits.experts_ns), time.perf_counter()
        rows = self._run(parts := cut(chunks, policy.choose(tokens)))
        waited_s, experts_s = (waits.waited_ns - before.waited_ns) / 1e9, (waits.experts_ns - before.experts_ns) / 1e9
        policy.record(tokens, len(parts), Timing(time.perf_counter() - started_s, waited_s, experts_s))
        return rows

    def _run(self, parts: list[list[Chunk]]) -> Tensor:
        passes = [self._start(index, HostBatch.of(part)) for index, part in enumerate(parts)]
        if len(passes) == 1 and (self._experts.is_local or not self.timeline.is_on):
            self.timeline.begin()
            whole = finish(passes[0], self.timeline.note_progress)
            self.timeline.end("layers")
            return whole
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
        return self.decoder.forward(batch.to(self.decoder.kernels.device), self._cache, self._experts)
