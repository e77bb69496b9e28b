"""Runs one step's chunks through the model."""

import torch
from torch import Tensor

from moesaic.protos.worker_pb2 import Progress
from moesaic.workers.attention.batch import HostBatch
from moesaic.workers.attention.graphs import DecodeGraphs
from moesaic.workers.attention.sampling import Query, Sampler
from moesaic.workers.attention.sequence import Chunk
from moesaic.workers.exchange.seam import Experts
from moesaic.workers.models.decoder import Decoder

LOGIT_ROWS = 128  # at a time, since a scored prompt's logits could take gigabytes


class ModelRunner:
    def __init__(
        self, decoder: Decoder, cache: list[Tensor], experts: Experts, sampler: Sampler, graphs: DecodeGraphs | None
    ) -> None:
        self._decoder = decoder
        self._cache = cache
        self._experts = experts
        self._sampler = sampler
        self._graphs = graphs

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[Progress]:
        rows = self._forward(HostBatch.of(chunks))
        progress = {chunk.sequence: Progress() for chunk in chunks}
        queries = [Query(chunk.sequence, position) for chunk in chunks for position in chunk.logit_positions]
        for start in range(0, len(queries), LOGIT_ROWS):
            part = slice(start, start + LOGIT_ROWS)
            entries = self._sampler(self._decoder.logits(rows[part]), queries[part])
            for query, entry in zip(queries[part], entries, strict=True):
                own = progress[query.sequence]
                if entry is None:
                    own.error = f"the model's logits at position {query.position} are not finite: check its weights"
                elif query.known_token is not None:
                    own.prompt_logprobs.append(entry)
                else:
                    own.token_id = entry.token_id
                    if query.alternatives is not None:
                        own.logprob.CopyFrom(entry)
        return list(progress.values())

    def _forward(self, batch: HostBatch) -> Tensor:
        if self._graphs and self._graphs.can_run(batch):
            return self._graphs.forward(batch)
        return self._decoder.forward(batch.to(self._decoder.kernels.device), self._cache, self._experts)
