"""Steps as CUDA graphs, which spare the host some ten kernel launches a layer.

A step is one graph, with all its micro-batches, if its experts are colocated or behind `ipc` links and no layer
streams. Otherwise there is one for each stretch between two pauses: an NCCL transfer's size depends on the routing, and
a captured one could not be aborted. A graph serves any mix of prefill and decode, since all that differs between steps
is read from the device.
"""

import bisect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import cast

import torch
from torch import Tensor, float32, int32

from moesaic.protos.process.silence import note_progress
from moesaic.workers.attention.execution.batch import HostBatch
from moesaic.workers.attention.execution.kv_cache import KvCache
from moesaic.workers.attention.execution.recorded_decode import COLOCATED_RECORDED_ROWS, Interleaved
from moesaic.workers.attention.execution.recorder import Recording, record
from moesaic.workers.attention.execution.turns import run_to_first_pause, take_turns
from moesaic.workers.exchange.remote_experts import RemoteExperts
from moesaic.workers.exchange.timeline import Timeline
from moesaic.workers.experts.local_experts import LocalExperts
from moesaic.workers.kernels.interface import Capture
from moesaic.workers.kernels.memory import allocate, upload
from moesaic.workers.kernels.streams import SideStream
from moesaic.workers.models.decoder import Batch, Decoder
from moesaic.workers.models.services.experts_interface import ExpertCall, Experts
from moesaic.workers.models.services.pauses import Pass, finish

# Tokens in a micro-batch. In a step with more than the last, running the kernels takes longer than launching them.
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024)


class StepGraphs:
    """Runs steps from graphs. Capturing is slow, so a few sizes are recorded ahead, and micro-batches are padded."""

    def __init__(
        self,
        decoder: Decoder,
        cache: KvCache,
        experts: Experts,
        max_tokens: int,
        most_parts: int,
        new_capture: Callable[[], Capture],
        only_largest: bool = False,
    ) -> None:
        """With `only_largest`, it records just enough to take the memory that all the graphs will."""
        # The form is chosen once, since there is memory for only one.
        self.is_whole = experts.is_recordable and not decoder.has_pauses
        self._experts = experts
        self._new_capture = new_capture
        self._stream = SideStream(decoder.kernels.device)
        most_tokens = min(max_tokens, _SIZES[-1])
        self._sizes = {count: _sizes_up_to(-(-most_tokens // count)) for count in range(1, most_parts + 1)}
        if only_largest:
            self._sizes = {count: sizes[-1:] for count, sizes in self._sizes.items()}
        self._parts = [
            _Part(decoder, cache, experts, count - 1, sizes[-1], self.is_whole) for count, sizes in self._sizes.items()
        ]
        self._forget()
        for size in self._sizes[1]:  # no kernel may be compiled or loaded during a capture
            self._parts[0].load(HostBatch.blank(size, decoder.spec.cache), size)
            finish(self._parts[0].start(size))
            note_progress()
        if isinstance(experts, LocalExperts):
            experts.take_load()
        for count, sizes in self._sizes.items():
            for size in reversed(sizes):  # the smaller then fit in the memory of the larger
                if self.is_whole:
                    self._whole_step(size, count)
                else:
                    self._stretches(size, count)
                note_progress()

    def can_run(self, tokens: int) -> bool:
        """Whether a graph fits. A whole step's graph cannot be used while the host must drive or trace a link."""
        return tokens <= self._sizes[1][-1] and (self._experts.is_recordable or not self.is_whole)

    def launch(
        self,
        batch: HostBatch,
        count: int,
        timeline: Timeline,
        on_launch: Callable[[], None],
        token_ids: Tensor | None = None,
    ) -> Callable[[], Tensor]:
        """Start a step. Returns a function that finishes it, and gives the final rows of the batch's wanted tokens.

        A step is launched ahead with `token_ids` on the device, which take the place of the batch's. The device then
        gets all the work that needs no host. No exchange begins, so such a step need never be finished.
        """
        if self._generation != self._experts.generation and not self._parts[0].is_buffered:
            self._forget()
        pieces = batch.cut(count)
        lengths = [piece.size for piece in pieces]
        size = self._sizes[count][bisect.bisect_left(self._sizes[count], max(lengths))]
        own_ids = [None] * count if token_ids is None else token_ids.split_with_sizes(lengths)
        for part, piece, ids in zip(self._parts, pieces, own_ids, strict=False):
            part.load(piece, size, ids)

        def wanted_rows(results: list[Tensor]) -> Tensor:
            rows = torch.cat([own[:length] for own, length in zip(results, lengths, strict=True)])
            return rows if batch.is_decode else rows.index_select(0, upload(batch.wanted, rows.device))

        if self.is_whole:
            replay, results = self._whole_step(size, count)
            on_launch()
            timeline.begin()
            replay()
            timeline.end("layers")
            return lambda: wanted_rows(results)
        passes = [recording.replay() for recording in self._stretches(size, count)]
        on_launch()
        if token_ids is not None:
            passes = list(map(run_to_first_pause, passes))
        return lambda: wanted_rows(take_turns(passes, timeline))

    def _forget(self) -> None:
        self._generation = self._experts.generation
        self._whole_steps: dict[tuple[int, int], Interleaved] = {}  # by size and count
        self._recordings: dict[tuple[int, int], Recording] = {}  # by size and part
        torch.cuda.empty_cache()  # a capture cannot take memory that torch has cached
        # The parts' stretches take turns, so each part has memory of its own.
        self._captures = [self._new_capture() for _ in self._parts]

    def _whole_step(self, size: int, count: int) -> Interleaved:
        if (size, count) not in self._whole_steps:
            with self._capturing():
                self._captures[0].begin()
                rows = take_turns([part.start(size) for part in self._parts[:count]], Timeline(""))
                self._whole_steps[size, count] = Interleaved(self._captures[0].end(), rows)
        return self._whole_steps[size, count]

    def _stretches(self, size: int, count: int) -> list[Recording]:
        for index in range(count):
            if (size, index) not in self._recordings:
                with self._capturing():
                    self._recordings[size, index] = record(self._parts[index].start(size), self._captures[index])
        return [self._recordings[size, index] for index in range(count)]

    def _capturing(self) -> AbstractContextManager[None]:
        self._stream.follow_compute()
        self._stream.finish()
        return self._stream.current()


def _sizes_up_to(tokens: int) -> list[int]:
    return [*(size for size in _SIZES if size < tokens), tokens]


class _Part:
    """The fixed inputs of one micro-batch, which all its sizes share. `HostBatch.padded` gives their layout."""

    def __init__(
        self, decoder: Decoder, cache: KvCache, experts: Experts, index: int, most_rows: int, is_whole: bool
    ) -> None:
        self._decoder = decoder
        self._cache = cache
        self._experts = experts
        self._index = index
        self._is_whole = is_whole
        device = decoder.kernels.device
        self._token_fields = decoder.spec.cache.token_fields
        self._inputs = allocate(((self._token_fields + 2) * most_rows + 2,), int32, device)
        self._counting = torch.arange(most_rows, dtype=int32, device=device)
        splits_on_device = isinstance(experts, RemoteExperts) and experts.splits_on_device
        self._buffered = None if experts.is_local or splits_on_device else _Buffered(decoder, experts, most_rows)
        self.is_buffered = self._buffered is not None  # if so, its graphs hold no address of the experts

    def load(self, batch: HostBatch, size: int, token_ids: Tensor | None = None) -> None:
        padded = batch.padded(size)
        self._inputs[: len(padded)].copy_(upload(padded, self._inputs.device))
        if token_ids is not None:
            self._inputs[: batch.size] = token_ids
            self._inputs[batch.size : size] = token_ids[-1]
        if self._buffered:
            self._buffered.real_rows = batch.size

    def start(self, size: int) -> Pass:
        lengths = [self._token_fields * size, size + 1, size, 1]
        tokens, starts, sequence_ids, real_rows = self._inputs[: sum(lengths)].split_with_sizes(lengths)
        batch = Batch.of(tokens.view(-1, size), starts, sequence_ids, self._counting[:size], self._cache.stores)
        experts = self._experts
        if self._buffered:
            experts = cast(Experts, _Routed(self._buffered.dispatch, is_recordable=False))
        elif isinstance(experts, RemoteExperts):
            experts = cast(Experts, _Routed(partial(experts.dispatch_in, self._index, real_rows), self._is_whole))
        elif isinstance(experts, LocalExperts) and size > COLOCATED_RECORDED_ROWS:
            experts = experts.counting()
        return (yield from self._decoder.forward(batch, self._cache.layers, experts))  # so that it embeds when captured


class _Routed:
    """As much of `Experts` as a layer uses."""

    is_local = False

    def __init__(self, dispatch: Callable[[int, Tensor, Tensor, Tensor], ExpertCall], is_recordable: bool) -> None:
        self.dispatch = dispatch
        self.is_recordable = is_recordable


class _Buffered:
    """Makes experts that the host drives fit between two graphs, by passing all their tensors through fixed buffers."""

    def __init__(self, decoder: Decoder, experts: Experts, most_rows: int) -> None:
        spec = decoder.spec
        device = decoder.kernels.device
        self.real_rows = 0  # the rest are padding, which crosses no link
        self._experts = experts
        self._inputs = (
            allocate((most_rows, spec.expert_row_width), decoder.kernels.dtype, device),
            allocate((most_rows, spec.top_k), int32, device),
            allocate((most_rows, spec.top_k), float32, device),
        )
        self._result = allocate((most_rows, spec.expert_row_width), float32, device)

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
