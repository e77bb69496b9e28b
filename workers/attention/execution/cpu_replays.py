"""Decode steps on the CPU as recorded kernel calls: what `graphs` is to a GPU.

Streaming the weights empties the caches, so the Python between two kernels runs cold.
Padding would cost arithmetic here, and recording costs only that Python, so each size is recorded when it first comes.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.workers.attention.execution.batch import HostBatch
from moesaic.workers.kernels.interface import Capture
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.models.decoder import Batch, Decoder, Pass, finish
from moesaic.workers.models.experts_interface import Experts, Handle, Phases, Waits

_MOST_ROWS = 32


class _Stretch(NamedTuple):
    replay: Callable[[], object]
    layer: int
    handle: Handle  # of the call that it prepares
    meanwhile: Callable[[], object] = lambda: None  # a shared expert, while that call is away


class _Step(NamedTuple):
    stretches: list[_Stretch]  # none if the experts are local
    last_replay: Callable[[], object]
    rows: Tensor


class DecodeReplays:
    def __init__(self, decoder: Decoder, cache: list[Tensor], experts: Experts, capture: Capture) -> None:
        self._decoder, self._cache, self._experts, self._capture = decoder, cache, experts, capture
        self._tokens = allocate((2 + decoder.tables, _MOST_ROWS), torch.int32)
        self._blocks = allocate((decoder.tables, _MOST_ROWS, decoder.most_blocks), torch.int32)
        self._counting = torch.arange(_MOST_ROWS + 1, dtype=torch.int32)
        self._floats = allocate((2, _MOST_ROWS, decoder.spec.width), torch.float32)
        self._steps: dict[int, _Step] = {}
        self._phases = experts if isinstance(experts, Phases) and not experts.is_local else None
        self._generation = 0

    def can_run(self, batch: HostBatch) -> bool:
        recordable = not self._phases or self._phases.can_record
        return recordable and batch.is_decode and batch.sequences <= _MOST_ROWS

    def forward(self, batch: HostBatch) -> Pass:
        """As `Decoder.forward`. The result lasts until the next call."""
        _, size, width = batch.blocks.shape
        self._tokens.numpy()[:, :size], self._blocks.numpy()[:, :size, :width] = batch.tokens, batch.blocks
        embedded, residual = self._floats[:, :size]
        embedded.copy_(self._decoder.embed(self._tokens[0, :size]))
        residual.zero_()
        if self._phases and self._phases.generation != self._generation:
            self._steps, self._generation = {}, self._phases.generation
        if size not in self._steps:
            self._steps[size] = self._record(embedded, residual)
        step = self._steps[size]
        if phases := self._phases:
            for replay, layer, handle, meanwhile in step.stretches:
                replay()
                phases.start(handle)
                meanwhile()
                yield layer
                phases.wait(handle)
        step.last_replay()
        return step.rows

    def _record(self, embedded: Tensor, residual: Tensor) -> _Step:
        size = len(embedded)
        batch = Batch.of(
            self._tokens[:, :size], self._counting[: size + 1], self._blocks[:, :size], self._counting[:size]
        )
        stretches: list[_Stretch] = []
        experts = _Cutter(self._phases, self._capture, stretches) if self._phases else self._experts
        self._capture.begin()
        rows = finish(self._decoder.run_layers(embedded, residual, batch, self._cache, experts))
        return _Step(stretches, self._capture.end(), rows)


class _Cutter:
    """Stands in for the experts during a recording, and cuts it where each call starts."""

    is_local = False

    def __init__(self, phases: Phases, capture: Capture, stretches: list[_Stretch]) -> None:
        self.waits = Waits()
        self._phases, self._capture, self._stretches = phases, capture, stretches

    def dispatch(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Handle:
        handle = self._phases.prepare(layer, rows, expert_ids, weights)
        self._stretches.append(_Stretch(self._capture.end(), layer, handle))
        self._capture.begin()
        return handle

    def combine(self, handle: Handle) -> Tensor:
        self._stretches[-1] = self._stretches[-1]._replace(meanwhile=self._capture.end())
        self._capture.begin()
        return self._phases.gather(handle)

    def close(self) -> None:
        pass
