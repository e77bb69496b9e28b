"""A step's forward pass: its micro-batches take turns, layer by layer."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from moesaic.workers.attention.batch import HostBatch
from moesaic.workers.attention.graphs import DecodeGraphs
from moesaic.workers.attention.micro_batches import MicroBatchPolicy, Timing, cut
from moesaic.workers.attention.sequence import Chunk
from moesaic.workers.exchange.seam import Experts, Waits
from moesaic.workers.models.decoder import Decoder, Pass, finish
from moesaic.workers.timeline import Timeline


class Pipeline:
    def __init__(
        self,
        decoder: Decoder,
        cache: list[Tensor],
        experts: Experts,
        graphs: Sequence[DecodeGraphs] = (),
        micro_batches: int | MicroBatchPolicy = 1,
        timeline: Timeline | None = None,
    ) -> None:
        """`graphs` has an entry for each of the first micro-batches."""
        self.decoder = decoder
        self.micro_batches = micro_batches
        self.timeline = timeline or Timeline("")
        self._cache = cache
        self._experts = experts
        self._graphs = graphs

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
        if len(passes) == 1 and not self.timeline.is_on:
            return finish(passes[0])
        rows: list[Tensor] = []
        while not rows:  # all passes pause equally often, so they end in the same round
            for index, forward in enumerate(passes):
                self.timeline.begin(index)
                try:
                    self.timeline.end("attention", next(forward))
                except StopIteration as end:
                    rows.append(end.value)
        return torch.cat(rows)

    def _start(self, index: int, batch: HostBatch) -> Pass:
        if index < len(self._graphs) and self._graphs[index].can_run(batch):
            return self._graphs[index].forward(batch)
        return self.decoder.forward(batch.to(self.decoder.kernels.device), self._cache, self._experts)
