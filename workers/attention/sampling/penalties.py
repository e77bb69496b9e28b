"""Each running sequence's penalties and logit bias, kept from step to step."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from moesaic.protos.inference_pb2 import Sampling
from moesaic.workers.attention.scheduling.step import NewSequence, StepPlan
from moesaic.workers.kernels.memory import allocate, upload


@dataclass
class _Counts:
    """How often each token is in one sequence's output."""

    sampling: Sampling
    of_token: Counter[int]
    length: int  # of the sequence, as far as it has been counted
    draft: tuple[int, ...] = ()  # that followed in its last chunk. The next one's start shows how much was accepted.

    def offset(self, token: int, more: int = 0) -> float:
        sampling = self.sampling
        penalty = np.float32((self.of_token[token] + more) * sampling.frequency_penalty + sampling.presence_penalty)
        return sampling.logit_bias.get(token, 0.0) - float(penalty)


class Penalties:
    """Two tables on the sampler's device, with a row for each sequence id and a column for each token.

    A repeated token's logit is divided by the repetition penalty, or multiplied if it is negative. Then every logit
    gets its offset, which holds the bias and the frequency and presence penalties. A step writes one entry for each new
    token, so its cost does not grow with the context. Only the rows of sequences that are `in` this object are valid.
    """

    def __init__(self, max_running: int, vocab_size: int, device: torch.device) -> None:
        self.is_repeated = allocate((max_running, vocab_size), torch.bool, device)
        self.offsets = allocate((max_running, vocab_size), torch.float32, device)
        self._device = device
        self._counts: dict[int, _Counts] = {}

    def __contains__(self, sequence_id: int) -> bool:
        return sequence_id in self._counts

    def update(self, plan: StepPlan) -> None:
        """Count the plan's tokens that have not been counted yet."""
        offsets: dict[tuple[int, int], float] = {}
        for sequence_id, sequence in plan.sequences.items():
            self._counts.pop(sequence_id, None)
            if sequence and _has_any(sequence.prompt.sampling):
                counts = self._start(sequence_id, sequence)
                offsets |= {(sequence_id, token): counts.offset(token) for token in counts.of_token}
        if not self._counts:
            return
        taken = 0  # of the plan's tokens, by the chunks so far
        for sequence_id, start, end, _, _ in plan.chunks:
            taken += end - start
            draft = plan.drafts[sequence_id].tokens if sequence_id in plan.drafts else ()
            if sequence_id not in self._counts:
                continue
            counts = self._counts[sequence_id]
            if (real_end := end - len(draft)) > counts.length:
                accepted = counts.draft[: max(start - counts.length, 0)]
                for token in (*accepted, *plan.token_ids[taken - end + max(counts.length, start) : taken - len(draft)]):
                    counts.of_token[token] += 1
                    offsets[sequence_id, token] = counts.offset(token)
                counts.length = real_end
            counts.draft = draft
        if offsets:
            vocab_size = self.offsets.shape[1]
            entries = self._upload([sequence_id * vocab_size + token for sequence_id, token in offsets])
            self.is_repeated.view(-1).index_fill_(0, entries, True)
            self.offsets.view(-1).index_copy_(0, entries, self._upload(list(offsets.values()), np.float32))

    def offsets_after(self, sequence_id: int, drafted: Iterable[int]) -> dict[int, float]:
        """The offsets that these tokens would have once they were counted. They would be repeated, too."""
        return {token: self._counts[sequence_id].offset(token, more) for token, more in Counter(drafted).items()}

    def _start(self, sequence_id: int, sequence: NewSequence) -> _Counts:
        prompt = sequence.prompt
        self.offsets[sequence_id].zero_()
        if prompt.sampling.logit_bias:
            tokens, biases = prompt.logit_bias
            self.offsets[sequence_id].index_copy_(0, self._upload(tokens), self._upload(biases, np.float32))
        if prompt.sampling.repetition_penalty != 1:
            self.is_repeated[sequence_id].zero_().index_fill_(0, self._upload(prompt.tokens), True)
        counts = _Counts(prompt.sampling, Counter(sequence.output), len(prompt.tokens) + len(sequence.output))
        self._counts[sequence_id] = counts
        return counts

    def _upload(self, values: Iterable[float], dtype: type = np.int64) -> torch.Tensor:
        return upload(np.array(values, dtype), self._device)


def _has_any(sampling: Sampling) -> bool:
    penalties = sampling.repetition_penalty - 1, sampling.frequency_penalty, sampling.presence_penalty
    return any(penalties) or bool(sampling.logit_bias)
