"""Running a step: the forward pass, the head, and sampling."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from moesaic.protos.inference_pb2 import TokenLogprob
from moesaic.workers.attention.execution.forward import ForwardRunner
from moesaic.workers.attention.sampling.penalties import Penalties
from moesaic.workers.attention.sampling.rules import Query, Sampler
from moesaic.workers.attention.scheduling.step import TO_CHOOSE, ChunkOutput, Draft, NewSequence, StepOutput, StepPlan
from moesaic.workers.kernels.memory import upload

LOGIT_ROWS = 128  # at a time, since a scored prompt's logits could take gigabytes
_NO_DRAFT = Draft(())


class ModelRunner:
    """The `Runner` of a real model. Between steps it remembers the running sequences, and their penalties."""

    def __init__(self, forward: ForwardRunner, sampler: Sampler) -> None:
        decoder = forward.decoder
        self.forward = forward
        self.sampler = sampler
        self.keeps_rows = False
        self.kept_rows = torch.empty(0)  # if so, the final rows of all the last step's tokens
        self._sequences: dict[int, NewSequence] = {}
        self.penalties = Penalties(forward.cache.max_running, decoder.spec.vocab_size, decoder.kernels.device)

    @torch.inference_mode()
    def run(self, plan: StepPlan) -> StepOutput:
        for sequence_id, sequence in plan.sequences.items():
            if sequence:
                self._sequences[sequence_id] = sequence
            else:
                self._sequences.pop(sequence_id, None)
        self.penalties.update(plan)
        rows = self._keep_rows(plan) if self.keeps_rows else self._final_rows(plan)

        self.forward.timeline.begin()
        outputs = {chunk.sequence_id: ChunkOutput([], []) for chunk in plan.chunks}
        queries = list(self._queries(plan))
        for query, entry in zip(queries, self._sample(rows, queries), strict=True):
            output = outputs[query.sequence_id]
            if query.drafted:
                # A token that fails here is left for the next step, which then reports the error after the right token.
                if entry and query.drafted == tuple(token.token_id for token in output.tokens):
                    output.tokens.append(entry)
            elif entry is None:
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

    def _keep_rows(self, plan: StepPlan) -> Tensor:
        everywhere = replace(plan, chunks=[chunk._replace(first_logits=chunk.start) for chunk in plan.chunks])
        self.kept_rows = rows = self.forward.run(everywhere)
        is_wanted = np.concatenate([np.arange(chunk.start, chunk.end) >= chunk.first_logits for chunk in plan.chunks])
        return rows.index_select(0, upload(is_wanted.nonzero()[0], rows.device))

    def _sample(self, rows: Tensor, queries: list[Query]) -> list[TokenLogprob | None]:
        parts = self._logits(rows, queries)
        return [entry for logits, part in parts for entry in self.sampler(logits, part, self.penalties)]

    def _logits(self, rows: Tensor, queries: list[Query]) -> Iterator[tuple[Tensor, list[Query]]]:
        for start in range(0, len(queries), LOGIT_ROWS):
            part = slice(start, start + LOGIT_ROWS)
            yield self.forward.decoder.logits(rows[part]), queries[part]

    def _queries(self, plan: StepPlan) -> Iterator[Query]:
        """A query for each of the forward pass's final rows."""
        taken = 0  # of the plan's tokens, by the chunks so far
        for sequence_id, start, end, first_logits, next_token in plan.chunks:
            sequence = self._sequences[sequence_id]
            owner = sequence_id, sequence.prompt, sequence.choice
            draft = plan.drafts.get(sequence_id, _NO_DRAFT)
            real_end = end - len(draft.tokens)
            for position in range(first_logits, real_end):
                token = next_token if position + 1 == real_end else plan.token_ids[taken + position + 1 - start]
                yield Query(*owner, position, token, plan.masks.get(sequence_id))
            for index in range(len(draft.tokens)):
                mask = draft.masks[index] if draft.masks else None
                yield Query(*owner, real_end + index, TO_CHOOSE, mask, draft.tokens[: index + 1])
            taken += end - start
