"""Sampling on the CPU, row by row."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moesaic.protos.inference_pb2 import Sampling, TokenLogprob
from moesaic.workers.attention.sampling.penalties import Penalties
from moesaic.workers.attention.sampling.rules import GREEDY_BELOW, HOTTEST, Query

Floats: TypeAlias = NDArray[np.float32]

_GROUP = 64


def sample_on_host(logits: Tensor, queries: list[Query], penalties: Penalties) -> list[TokenLogprob | None]:
    return [_entry(row, query, penalties) for row, query in zip(logits.numpy(), queries, strict=True)]


def _entry(logits: Floats, query: Query, penalties: Penalties) -> TokenLogprob | None:
    if not np.isfinite(logits).all():
        return None
    token = _choose(_adjusted(logits, query, penalties), query) if query.chooses else query.next_token
    return TokenLogprob(token_id=token) if query.alternatives is None else _score(logits, token, query.alternatives)


def _choose(logits: Floats, query: Query) -> int:
    sampling = query.sampling
    if sampling.temperature < GREEDY_BELOW:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) / min(sampling.temperature, HOTTEST))
    candidates = _survivors(logits, weights, sampling)
    sums = weights[candidates].cumsum(dtype=np.float64)
    point = query.draw() * sums[-1]
    return int(candidates[sums.searchsorted(point, side="right")])


def _score(logits: Floats, token: int, alternatives: int) -> TokenLogprob:
    """The token's log-probability under the model itself, and those of the likeliest tokens."""
    shifted = logits - logits.max()
    log_total = np.log(np.exp(shifted).sum())
    entry = TokenLogprob(token_id=token, logprob=shifted[token] - log_total)
    if alternatives:
        top = _likeliest(logits, alternatives)
        for other, logprob in zip(top.tolist(), (shifted[top] - log_total).tolist(), strict=True):
            entry.top.add(token_id=other, logprob=logprob)
    return entry


def _likeliest(logits: Floats, count: int) -> NDArray[np.intp]:
    """The `count` likeliest tokens in order, with ties by token id.

    The maxima of a few hundred groups give a floor that most tokens are under, so only a few are sorted.
    """
    maxima = logits[: len(logits) - len(logits) % _GROUP].reshape(_GROUP, -1).max(axis=0)
    candidates = np.flatnonzero(logits >= _kth_highest(maxima if len(maxima) >= count else logits, count))
    return candidates[np.argsort(-logits[candidates], kind="stable")[:count]]


def _kth_highest(values: Floats, k: int) -> np.float32:
    place = max(len(values) - k, 0)
    return np.float32(np.partition(values, place)[place])


def _adjusted(logits: Floats, query: Query, penalties: Penalties) -> Floats:
    """The logits after the penalties, the bias and the mask. `logits` is left as it is."""
    if query.sequence_id in penalties:
        logits = logits.copy()
        is_repeated = penalties.is_repeated.numpy()[query.sequence_id]
        offsets = penalties.offsets.numpy()[query.sequence_id]
        if changes := penalties.offsets_after(query.sequence_id, query.drafted):
            is_repeated = is_repeated.copy()
            is_repeated[list(changes)] = True
            offsets = offsets.copy()
            offsets[list(changes)] = list(changes.values())
        if query.sampling.repetition_penalty != 1:
            factor = np.float32(query.sampling.repetition_penalty)
            repeated = np.flatnonzero(is_repeated)
            values = logits[repeated]
            logits[repeated] = np.where(values > 0, values / factor, values * factor)
        logits += offsets
    allowed = query.allowed_tokens(len(logits))
    return logits if allowed is None else np.where(allowed, logits, -np.inf)


def _survivors(logits: Floats, weights: Floats, sampling: Sampling) -> NDArray[np.intp]:
    """The tokens that pass top-k, top-p and min-p, in that order. Tokens that tie stay or go together."""
    tokens = np.flatnonzero(logits >= _kth_highest(logits, sampling.top_k) if sampling.top_k else weights > 0)
    floor = sampling.min_p  # the likeliest token's weight is 1
    if sampling.top_p < 1:
        descending = np.sort(weights[tokens])[::-1]
        sums = descending.cumsum(dtype=np.float64)
        floor = max(floor, descending[sums.searchsorted(sampling.top_p * sums[-1])])
    return tokens[weights[tokens] >= floor] if floor else tokens
