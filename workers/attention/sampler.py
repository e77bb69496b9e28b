"""From one position's logits to a token and its log-probability. Nothing here sees the rest of the batch."""

import struct
from hashlib import blake2b
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from moesaic.protos.inference_pb2 import Alternative, Sampling, TokenLogprob
from moesaic.workers.attention.sequence import Sequence

Floats: TypeAlias = NDArray[np.float32]

_GREEDY_BELOW = 1e-6  # temperatures
_HOTTEST = 1e30  # beyond it every token is as likely as any other anyway


def draw(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so a sequence draws the same wherever it runs."""
    digest = blake2b(struct.pack("<3q", seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def sample(logits: Floats, sequence: Sequence) -> int:
    """The sequence's next token. `logits` is left as it is."""
    sampling = sequence.sampling
    logits = _adjust(logits, sequence)
    if sampling.temperature < _GREEDY_BELOW:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) / min(sampling.temperature, _HOTTEST))
    candidates = _survivors(logits, weights, sampling)
    sums = weights[candidates].cumsum(dtype=np.float64)
    point = draw(sampling.seed, sequence.choice, len(sequence.tokens)) * sums[-1]
    return int(candidates[sums.searchsorted(point, side="right")])


def score(logits: Floats, token: int, alternatives: int) -> TokenLogprob:
    """The token's log-probability under the model itself, and those of the likeliest tokens."""
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top = np.flatnonzero(logits >= _kth_highest(logits, alternatives)).tolist() if alternatives else []
    top.sort(key=lambda other: -logits[other])
    return TokenLogprob(
        token_id=token,
        logprob=logprobs[token],
        top=[Alternative(token_id=other, logprob=logprobs[other]) for other in top[:alternatives]],
    )


def _kth_highest(values: Floats, k: int) -> np.float32:
    place = max(len(values) - k, 0)
    return np.float32(np.partition(values, place)[place])


def _adjust(logits: Floats, sequence: Sequence) -> Floats:
    """Apply the penalties and the bias."""
    sampling = sequence.sampling
    counts_matter = sampling.frequency_penalty or sampling.presence_penalty
    if sampling.repetition_penalty == 1 and not counts_matter and not sampling.logit_bias:
        return logits
    logits = logits.copy()
    if (penalty := sampling.repetition_penalty) != 1:
        seen = np.array(sequence.tokens)
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if counts_matter:
        seen, counts = np.unique(np.array(sequence.tokens[sequence.prompt_length :], np.int64), return_counts=True)
        logits[seen] -= counts * sampling.frequency_penalty + sampling.presence_penalty
    for token, bias in sampling.logit_bias.items():
        logits[token] += bias
    return logits


def _survivors(logits: Floats, weights: Floats, sampling: Sampling) -> NDArray[np.intp]:
    """The tokens that pass top-k, top-p and min-p, in that order. Tokens that tie stay or go together."""
    tokens = np.flatnonzero(logits >= _kth_highest(logits, sampling.top_k) if sampling.top_k else weights > 0)
    floor = sampling.min_p  # the likeliest token's weight is 1
    if sampling.top_p < 1:
        descending = np.sort(weights[tokens])[::-1]
        sums = descending.cumsum(dtype=np.float64)
        floor = max(floor, descending[sums.searchsorted(sampling.top_p * sums[-1])])
    return tokens[weights[tokens] >= floor] if floor else tokens
