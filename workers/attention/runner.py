"""Runs one step's chunks through the model."""

from collections.abc import Iterator
from itertools import accumulate, islice

import numpy as np
import torch
from torch import Tensor

from moesaic.protos.blocks import BLOCK_TOKENS
from moesaic.protos.worker_pb2 import Progress
from moesaic.workers.attention.sampler import Floats, sample, score
from moesaic.workers.attention.sequence import Chunk
from moesaic.workers.exchange.seam import Experts
from moesaic.workers.kernels.interface import Paging
from moesaic.workers.models.decoder import Batch, Decoder

_LOGIT_ROWS = 96  # at a time, since a scored prompt's logits could take gigabytes


class ModelRunner:
    def __init__(self, decoder: Decoder, cache: Tensor, experts: Experts) -> None:
        self._decoder = decoder
        self._cache = list(cache)
        self._experts = experts

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[Progress]:
        logits = self._logits(self._decoder.forward(_gather(chunks), self._cache, self._experts))
        return [_read_logits(chunk, islice(logits, len(chunk.logit_positions))) for chunk in chunks]

    def _logits(self, rows: Tensor) -> Iterator[Floats]:
        for start in range(0, len(rows), _LOGIT_ROWS):
            yield from self._decoder.logits(rows[start : start + _LOGIT_ROWS]).numpy()


def _gather(chunks: list[Chunk]) -> Batch:
    starts = [0, *accumulate(chunk.end - chunk.start for chunk in chunks)]
    blocks = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int32)
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    wanted: list[int] = []
    for chunk, block_row, end in zip(chunks, blocks, starts[1:], strict=True):
        own_blocks, span = chunk.sequence.blocks, range(chunk.start, chunk.end)
        block_row[: len(own_blocks)] = own_blocks
        token_ids += chunk.sequence.tokens[chunk.start : chunk.end]
        positions += span
        slots += (own_blocks[position // BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS for position in span)
        wanted += range(end - len(chunk.logit_positions), end)
    paging = Paging(_indices(positions), _indices(slots), _indices(starts), torch.from_numpy(blocks))
    return Batch(_indices(token_ids), paging, _indices(wanted))


def _indices(values: list[int]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32))


def _read_logits(chunk: Chunk, rows: Iterator[Floats]) -> Progress:
    sequence, sampling = chunk.sequence, chunk.sequence.sampling
    progress = Progress()
    for position, logits in zip(chunk.logit_positions, rows, strict=True):
        if not np.isfinite(logits).all():
            progress.error = f"the model's logits at position {position} are not finite: check its weights"
        elif position + 1 < len(sequence.tokens):
            progress.prompt_logprobs.append(score(logits, sequence.tokens[position + 1], sampling.prompt_logprobs))
        else:
            progress.token_id = sample(logits, sequence)
            if sampling.HasField("logprobs"):
                progress.logprob.CopyFrom(score(logits, progress.token_id, sampling.logprobs))
    return progress
