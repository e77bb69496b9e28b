"""What sampling means, on the host and on a GPU alike. A row's result depends on no other row."""

import struct
from collections.abc import Callable
from hashlib import blake2b
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moesaic.protos.inference_pb2 import TokenLogprob
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.scheduling.shared_prompt import SharedPrompt

Floats: TypeAlias = NDArray[np.float32]

GREEDY_BELOW = 1e-6  # temperatures
HOTTEST = 1e30  # beyond it every token is as likely as any other anyway


class Query(NamedTuple):
    """What one position's logits are for: to score the token after it, or to choose that token."""

    sequence: Sequence
    position: int

    @property
    def known_token(self) -> int | None:
        tokens = self.sequence.tokens
        return tokens[self.position + 1] if self.position + 1 < len(tokens) else None

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report, or None if not even the token's own score is wanted."""
        sampling = self.sequence.sampling
        if self.known_token is not None:
            return sampling.prompt_logprobs
        return sampling.logprobs if sampling.HasField("logprobs") else None


# From [rows, vocabulary] logits to each query's token and scores, or to None where the logits are not finite.
Sampler: TypeAlias = Callable[[Tensor, list[Query]], list[TokenLogprob | None]]


class Adjustment(NamedTuple):
    """The penalties and the bias. A logit is divided by its factor, or multiplied if negative, then offset."""

    tokens: NDArray[np.int64]  # each at most once
    factors: Floats
    offsets: Floats


class _FixedAdjustment(NamedTuple):
    """The part of the penalties and the bias that does not depend on the output. A prompt's answers share it."""

    tokens: NDArray[np.int64]  # sorted
    factors: Floats
    biases: NDArray[np.float64]


_FIXED: WeakKeyDictionary[SharedPrompt, _FixedAdjustment] = WeakKeyDictionary()


def _fixed_adjustment(prompt: SharedPrompt) -> _FixedAdjustment:
    if prompt not in _FIXED:
        sampling = prompt.sampling
        seen = np.array(prompt.tokens if sampling.repetition_penalty != 1 else [], np.int64)
        biased = np.array(list(sampling.logit_bias), np.int64)
        tokens = np.union1d(seen, biased)
        factors = np.ones(len(tokens), np.float32)
        factors[tokens.searchsorted(seen)] = sampling.repetition_penalty
        biases = np.zeros(len(tokens))
        biases[tokens.searchsorted(biased)] = [sampling.logit_bias[token] for token in biased.tolist()]
        _FIXED[prompt] = _FixedAdjustment(tokens, factors, biases)
    return _FIXED[prompt]


def adjustment(sequence: Sequence) -> Adjustment | None:
    sampling = sequence.sampling
    counts_matter = sampling.frequency_penalty or sampling.presence_penalty
    if sampling.repetition_penalty == 1 and not counts_matter and not sampling.logit_bias:
        return None
    fixed = _fixed_adjustment(sequence.prompt)
    made, counts = np.unique(np.array(sequence.output, np.int64), return_counts=True)
    places = fixed.tokens.searchsorted(made)
    is_new = places == fixed.tokens.searchsorted(made, side="right")
    tokens = np.concatenate([fixed.tokens, made[is_new]])
    places[is_new] = np.arange(len(fixed.tokens), len(tokens))
    factors, offsets = np.ones(len(tokens), np.float32), np.zeros(len(tokens), np.float32)
    factors[: len(fixed.tokens)] = fixed.factors
    factors[places] = sampling.repetition_penalty
    offsets[places] -= counts * sampling.frequency_penalty + sampling.presence_penalty
    offsets[: len(fixed.tokens)] += fixed.biases
    return Adjustment(tokens, factors, offsets)


def allowed_tokens(sequence: Sequence, vocab_size: int) -> NDArray[np.bool_] | None:
    """What the grammar and `min_tokens` leave, or None for all. A grammar that is complete ends the answer anyway."""
    too_short = len(sequence.output) < sequence.sampling.min_tokens
    if sequence.mask:
        bits = np.frombuffer(sequence.mask, np.uint8)
        allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)
    elif too_short:
        allowed = np.ones(vocab_size, np.bool_)
    else:
        return None
    if too_short:
        going_on = allowed.copy()
        going_on[np.asarray(sequence.prompt.stop_ids)] = False
        allowed = going_on if going_on.any() else allowed
    return allowed if allowed.any() else None  # the grammar has failed, which the engine reports at any token


def draw(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so a sequence draws the same wherever it runs."""
    digest = blake2b(struct.pack("<3q", seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53
