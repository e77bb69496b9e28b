"""Runs one step's chunks through the model."""

import torch

from moesaic.protos.worker_pb2 import Progress
from moesaic.workers.attention.execution.forward import Pipeline
from moesaic.workers.attention.sampling.rules import Query, Sampler
from moesaic.workers.attention.scheduling.sequence import Chunk

LOGIT_ROWS = 128  # at a time, since a scored prompt's logits could take gigabytes


class ModelRunner:
    def __init__(self, pipeline: Pipeline, sampler: Sampler) -> None:
        self.pipeline = pipeline
        self._sampler = sampler

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[Progress]:
        rows = self.pipeline.forward(chunks)
        self.pipeline.timeline.begin()
        progress = {chunk.sequence: Progress() for chunk in chunks}
        queries = [Query(chunk.sequence, position) for chunk in chunks for position in chunk.logit_positions]
        for start in range(0, len(queries), LOGIT_ROWS):
            part = slice(start, start + LOGIT_ROWS)
            entries = self._sampler(self.pipeline.decoder.logits(rows[part]), queries[part])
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
        self.pipeline.timeline.end("head and sampling")
        return list(progress.values())
