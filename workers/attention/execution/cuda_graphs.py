"""Decode steps as CUDA graphs, which spare the host some ten kernel launches a layer.

A colocated step is one graph. With expert workers it is one for each stretch between exchanges: a transfer's size
depends on the routing, and a captured one could not be aborted.
"""

import bisect
import gc
from collections.abc import Callable

import torch
from torch import Tensor, float32, int32

from moesaic.protos.process.silence import note_progress
from moesaic.workers.attention.execution.batch import HostBatch
from moesaic.workers.attention.execution.kv_cache import KvCache
from moesaic.workers.attention.execution.recorded_decode import RecordedDecode
from moesaic.workers.kernels.interface import Capture
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.kernels.streams import SideStream
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.layers.experts_interface import ExpertCall, Experts
from moesaic.workers.models.layers.pauses import Pass, finish

_SIZES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512)


class CudaCapture:
    """Records the work on a GPU as CUDA graphs, which share one pool of memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._collecting = gc.isenabled()
        gc.disable()  # freeing an old graph would spoil the capture
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")  # links' threads use CUDA too

    def end(self) -> Callable[[], object]:
        self._graph.capture_end()
        if self._collecting:
            gc.enable()
        return self._graph.replay


class DecodeGraphs(RecordedDecode):
    """Recorded decode steps on a GPU. Capturing is slow, so a few sizes are recorded ahead, and batches are padded."""

    def __init__(self, decoder: Decoder, cache: KvCache, experts: Experts, most_rows: int, capture: Capture) -> None:
        most_rows = min(most_rows, _SIZES[-1])
        self._sizes = (*(size for size in _SIZES if size < most_rows), most_rows)
        self._buffered = None if experts.is_local else _BufferedExperts(decoder, experts, most_rows)
        super().__init__(decoder, cache, self._buffered or experts, most_rows, capture)
        stream = SideStream(decoder.kernels.device)  # the default stream cannot be captured
        for size in reversed(self._sizes):  # the smaller then fit in the memory of the larger
            self._expect_rows(size)
            finish(self._layers(size))  # no kernel may be compiled or loaded during a capture
            stream.follow_compute()
            stream.finish()
            with stream.current():
                self._record(size)
            note_progress()

    def forward(self, batch: HostBatch) -> Pass:
        self._expect_rows(batch.sequences)
        size = self._sizes[bisect.bisect_left(self._sizes, batch.sequences)]
        rows = yield from super().forward(batch.padded(size))
        return rows[: batch.sequences]

    def _expect_rows(self, count: int) -> None:
        if self._buffered:
            self._buffered.real_rows = count


class _BufferedExperts:
    """Makes any experts fit between two graphs, by passing their inputs and their result through fixed buffers."""

    is_local = is_recordable = False
    can_record = True
    generation = 0

    def __init__(self, decoder: Decoder, experts: Experts, most_rows: int) -> None:
        spec = decoder.spec
        device = decoder.kernels.device
        self.waits = experts.waits
        self.real_rows = 0  # the rest are padding, which crosses no link
        self._experts = experts
        self._inputs = (
            allocate((most_rows, spec.width), decoder.kernels.dtype, device),
            allocate((most_rows, spec.top_k), int32, device),
            allocate((most_rows, spec.top_k), float32, device),
        )
        self._result = allocate((most_rows, spec.width), float32, device)

    def dispatch(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> ExpertCall:
        for buffer, tensor in zip(self._inputs, (rows, expert_ids, weights), strict=True):
            buffer[: len(rows)].copy_(tensor)
        size = len(rows)
        return ExpertCall(lambda: self._send(layer), lambda: self._receive(size), lambda: self._result[:size])

    def _send(self, layer: int) -> None:
        self._call = self._experts.dispatch(layer, *(buffer[: self.real_rows] for buffer in self._inputs))
        self._call.start()

    def _receive(self, size: int) -> None:
        self._call.wait()
        total = self._call.combine()
        self._result[: len(total)].copy_(total)
        if len(total) < size:
            self._result[len(total) : size].copy_(total[-1])
