"""Decode steps as CUDA graphs, which spare the host some ten kernel launches a layer.

A colocated step is one graph. With expert workers it is one for each stretch between exchanges: a transfer's size
depends on the routing, and a captured one could not be aborted.
"""

import bisect
import gc
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, float32, int32

from moesaic.protos.process.progress import note_progress
from moesaic.workers.attention.execution.batch import HostBatch
from moesaic.workers.kernels.interface import Capture
from moesaic.workers.kernels.memory import allocate, upload
from moesaic.workers.kernels.streams import SideStream
from moesaic.workers.models.decoder import Batch, Decoder, Pass, finish
from moesaic.workers.models.experts_interface import Experts, Handle, Waits

_SIZES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512)

# A part of a replay, which takes the number of rows that are not padding; or a layer, where the pass pauses.
Action: TypeAlias = Callable[[int], object] | int


class CudaCapture:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._graph: Any = None

    def begin(self) -> None:
        self._graph, self._collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing an old graph would spoil the capture
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")  # links' threads use CUDA too

    def end(self) -> Callable[[], object]:
        self._graph.capture_end()
        if self._collecting:
            gc.enable()
        replay: Callable[[], object] = self._graph.replay
        return replay


class DecodeGraphs:
    """Graphs read and write fixed addresses: all sizes share one set of input and output tensors."""

    def __init__(
        self, decoder: Decoder, cache: list[Tensor], experts: Experts, most_rows: int, capture: Capture
    ) -> None:
        most, device = min(most_rows, _SIZES[-1]), decoder.kernels.device
        self._sizes = (*(size for size in _SIZES if size < most), most)
        self._tokens = allocate((2 + decoder.tables, most), int32, device)
        self._blocks = allocate((decoder.tables, most, decoder.most_blocks), int32, device)
        self._rows = allocate((most, decoder.spec.width), decoder.kernels.dtype, device)
        self._counting = torch.arange(most + 1, dtype=int32, device=device)
        recorder = _Recorder(decoder, experts, most, capture)
        self._replays: dict[int, list[Action]] = {}

        stream = SideStream(device)  # the default stream cannot be captured
        for size in reversed(self._sizes):  # the smaller then fit in the memory of the larger
            batch = Batch.of(
                self._tokens[:, :size], self._counting[: size + 1], self._blocks[:, :size], self._counting[:size]
            )
            finish(decoder.forward(batch, cache, experts))  # no kernel may be compiled or loaded during a capture
            stream.follow_compute()
            stream.finish()
            with stream.current():
                recorder.begin()
                self._rows[:size].copy_(
                    finish(decoder.forward(batch, cache, experts if experts.is_local else recorder))
                )
                self._replays[size] = recorder.end()
            note_progress()

    def can_run(self, batch: HostBatch) -> bool:
        return batch.is_decode and batch.sequences <= self._sizes[-1]

    def forward(self, batch: HostBatch) -> Pass:
        """As `Decoder.forward`. The result lasts until the next call."""
        _, count, width = batch.blocks.shape
        size = self._sizes[bisect.bisect_left(self._sizes, count)]
        # Padding repeats the last row, so it wakes no further expert, and writes the same bits to the same slot.
        padded = np.minimum(np.arange(size), count - 1)
        self._tokens[:, :size].copy_(upload(batch.tokens.take(padded, axis=1), self._tokens.device))
        self._blocks[:, :size, :width].copy_(upload(batch.blocks.take(padded, axis=1), self._blocks.device))
        for action in self._replays[size]:
            if isinstance(action, int):
                yield action
            else:
                action(count)
        return self._rows[:count]


class _Recorder:
    """Stands in for remote experts during a capture: it cuts the graph at each call, and notes the call."""

    is_local = False

    def __init__(self, decoder: Decoder, experts: Experts, most_rows: int, capture: Capture) -> None:
        spec, kernels = decoder.spec, decoder.kernels
        self.waits = Waits()
        self._has_shared = bool(spec.shared_width)
        self._in_flight: Handle = None
        self._experts = experts
        self._capture = capture
        self._inputs = (
            allocate((most_rows, spec.width), kernels.dtype, kernels.device),
            allocate((most_rows, spec.top_k), int32, kernels.device),
            allocate((most_rows, spec.top_k), float32, kernels.device),
        )
        self._result = allocate((most_rows, spec.width), float32, kernels.device)
        self._actions: list[Action] = []

    def begin(self) -> None:
        self._actions = []
        self._capture.begin()

    def end(self) -> list[Action]:
        replay = self._capture.end()
        self._actions.append(lambda count: replay())
        return self._actions

    def dispatch(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Handle:
        size = len(rows)
        for fixed, tensor in zip(self._inputs, (rows, expert_ids, weights), strict=True):
            fixed[:size].copy_(tensor)

        def send(count: int) -> None:
            self._in_flight = self._experts.dispatch(layer, *(fixed[:count] for fixed in self._inputs))

        self.end().append(send)
        if self._has_shared:  # or there is nothing to capture until `combine`
            self._capture.begin()
        return layer, size

    def combine(self, handle: tuple[int, int]) -> Tensor:
        layer, size = handle

        def receive(count: int) -> None:
            total = self._experts.combine(self._in_flight)
            self._result[:count].copy_(total)
            if count < size:
                self._result[count:size].copy_(total[-1])

        (self.end() if self._has_shared else self._actions).extend([layer, receive])
        self._capture.begin()
        return self._result[:size]

    def close(self) -> None:
        pass
