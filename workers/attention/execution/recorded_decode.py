"""Decode steps as replays of recordings, one for each size of batch."""

import torch

from moesaic.workers.attention.execution.batch import HostBatch
from moesaic.workers.attention.execution.kv_cache import KvCache
from moesaic.workers.attention.execution.recorder import Recording, record
from moesaic.workers.kernels.interface import Capture
from moesaic.workers.kernels.memory import allocate, upload
from moesaic.workers.models.decoder import Batch, Decoder
from moesaic.workers.models.layers.experts_interface import Experts
from moesaic.workers.models.layers.pauses import Pass

CPU_RECORDED_ROWS = 32  # beyond that, the Python between kernels is a negligible part of a step


class RecordedDecode:
    """Runs decode batches of up to `most_rows` sequences from recordings, with the same bits as the decoder itself.

    Each size is recorded when it first comes. On a CPU that costs only one pass of Python, and it pays because
    streaming the weights empties the processor's caches, so the Python between two kernels would run cold.
    """

    def __init__(self, decoder: Decoder, cache: KvCache, experts: Experts, most_rows: int, capture: Capture) -> None:
        self._decoder = decoder
        self._cache = cache
        self._experts = experts
        self._most_rows = most_rows
        self._capture = capture
        self._recordings: dict[int, Recording] = {}
        self._generation = experts.generation
        # A recording reads fixed addresses, so all sizes share one set of inputs.
        device = decoder.kernels.device
        groups = len(decoder.spec.cache.groups)
        self._tokens = allocate((2 + groups, most_rows), torch.int32, device)
        self._sequence_ids = allocate((most_rows,), torch.int32, device)
        self._counting = torch.arange(most_rows + 1, dtype=torch.int32, device=device)
        self._embedded, self._residual = allocate((2, most_rows, decoder.spec.width), torch.float32, device)

    def can_run(self, batch: HostBatch) -> bool:
        return self._experts.can_record and batch.is_decode and batch.sequences <= self._most_rows

    def forward(self, batch: HostBatch) -> Pass:
        """As `Decoder.forward`. The result lasts until the next call."""
        size = batch.size
        self._tokens[:, :size].copy_(upload(batch.tokens, self._tokens.device))
        self._sequence_ids[:size].copy_(upload(batch.sequence_ids, self._tokens.device))
        self._embedded[:size].copy_(self._decoder.embed(self._tokens[0, :size]))
        self._residual[:size].zero_()
        if self._generation != self._experts.generation:
            self._generation = self._experts.generation
            self._recordings.clear()
        if size not in self._recordings:
            self._record(size)
        return self._recordings[size].replay()

    def _record(self, size: int) -> None:
        self._recordings[size] = record(self._layers(size), self._capture)

    def _layers(self, size: int) -> Pass:
        """A pass over the first `size` rows of the fixed inputs."""
        counting = self._counting
        batch = Batch.of(
            self._tokens[:, :size], counting[: size + 1], self._sequence_ids[:size], counting[:size], self._cache.tables
        )
        return self._decoder.run_layers(
            self._embedded[:size], self._residual[:size], batch, self._cache.layers, self._experts
        )
