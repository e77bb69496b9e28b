"""Running a step: the forward pass, the head, and sampling."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moesaic.protos.inference_pb2 import TokenLogprob
from moesaic.workers.attention.execution.forward import ForwardRunner
from moesaic.workers.attention.sampling.penalties import Penalties
from moesaic.workers.attention.sampling.rules import Query, Sampler
from moesaic.workers.attention.scheduling.step import ChunkOutput, NewSequence, StepOutput, StepPlan

LOGIT_ROWS = 128  # at a time, since a scored prompt's logits could take gigabytes


class ModelRunner:
    """The `Runner` of a real model. Between steps it remembers the running sequences, and their penalties."""

    def __init__(self, forward: ForwardRunner, sampler: Sampler) -> None:
        decoder = forward.decoder
        self.forward = forward
        self._sampler = sampler
        self._sequences: dict[int, NewSequence] = {}
        self._penalties = Penalties(forward.cache.max_running, decoder.spec.vocab_size, decoder.kernels.device)

    @torch.inference_mode()
    def run(self, plan: StepPlan) -> StepOutput:
        for sequence_id, sequence in plan.sequences.items():
            if sequence:
                self._sequences[sequence_id] = sequence
            else:
                self._sequences.pop(sequence_id, None)
        self._penalties.update(plan)
        rows = self._final_rows(plan)

        self.forward.timeline.begin()
        outputs = {chunk.sequence_id: ChunkOutput([], []) for chunk in plan.chunks}
        queries = list(self._queries(plan))
        for query, entry in zip(queries, self._sample(rows, queries), strict=True):
            output = outputs[query.sequence_id]
            if entry is None:
                error = f"the model's logits at position {query.position} are not finite: check its weights"
                outputs[query.sequence_id] = output._replace(error=error)
            elif query.chooses:
                output.tokens.append(entry)
            else:
                output.prompt_scores.append(entry)
        for sequence_id, _, end, *_ in plan.chunks if plan.routes_from else ():
            if sequence_id in plan.routes_from:
                routed = self.forward.cache.routed_experts(sequence_id, plan.routes_from[sequence_id], end)
                outputs[sequence_id] = outputs[sequence_id]._replace(routed_experts=routed)
        self.forward.timeline.end("head and sampling")
        return list(outputs.values())

    def _final_rows(self, plan: StepPlan) -> Tensor:
        return self.forward.run(plan)

    def _sample(self, rows: Tensor, queries: list[Query]) -> list[TokenLogprob | None]:
        parts = self._logits(rows, queries)
        return [entry for logits, part in parts for entry in self._sampler(logits, part, self._penalties)]

    def _logits(self, rows: Tensor, queries: list[Query]) -> Iterator[tuple[Tensor, list[Query]]]:
        for start in range(0, len(queries), LOGIT_ROWS):
            part = slice(start, start + LOGIT_ROWS)
            yield self.forward.decoder.logits(rows[part]), queries[part]

    def _queries(self, plan: StepPlan) -> Iterator[Query]:
        """One for each of the forward pass's rows."""
        taken = 0  # of the plan's tokens, by the chunks so far
        for sequence_id, start, end, first_logits, next_token in plan.chunks:
            sequence = self._sequences[sequence_id]
            for position in range(first_logits, end):
                token = next_token if position + 1 == end else plan.token_ids[taken + position + 1 - start]
                yield Query(sequence_id, sequence.prompt, sequence.choice, position, token, plan.masks.get(sequence_id))
            taken += end - start
