"""Sampling on the GPU, all rows at once, with one wait for the results.

torch picks its order of summation by the shape of the whole batch. So weights are summed as integers, whose sums are
the same in any order.
"""

import numpy as np
import torch
from torch import Tensor

from moesaic.protos.inference_pb2 import Alternative, TokenLogprob
from moesaic.workers.attention.sampling.penalties import Penalties
from moesaic.workers.attention.sampling.rules import GREEDY_BELOW, HOTTEST, Query
from moesaic.workers.kernels.memory import upload

_UNIT = 2.0**40  # the likeliest token's weight; millions of them fit in 63 bits


def sample_on_device(logits: Tensor, queries: list[Query], penalties: Penalties) -> list[TokenLogprob | None]:
    return list(map(entry_of, queries, score(logits, queries, penalties).tolist()))


def tokens_of(results: Tensor) -> Tensor:
    return results[:, 1].int()


def score(logits: Tensor, queries: list[Query], penalties: Penalties) -> Tensor:
    """For each row: whether it is finite, its token, and if any row is scored, the columns of `_scores`."""
    tokens = _choose(_masked(_penalized(logits, queries, penalties), queries), queries)
    if not all(query.chooses for query in queries):
        known = upload(np.array([query.next_token for query in queries]), logits.device)
        tokens = torch.where(known < 0, tokens, known)
    lowest, highest = logits.aminmax(dim=1, keepdim=True)
    columns = [lowest.isfinite() & highest.isfinite(), tokens[:, None]]
    if wanted := [query.alternatives for query in queries if query.alternatives is not None]:
        columns += _scores(logits - highest, tokens, min(max(wanted), logits.shape[1]))
    return torch.cat([column.double() for column in columns], dim=1)


def entry_of(query: Query, result: list[float]) -> TokenLogprob | None:
    """A query's token and scores from its row of `score`, or None if its logits were not finite."""
    finite, token, *scores = result
    if not finite:
        return None
    if query.alternatives is None:
        return TokenLogprob(token_id=int(token))
    logprob, *top = scores
    pairs = list(zip(top, top[len(top) // 2 :], strict=False))[: query.alternatives]
    others = [Alternative(token_id=int(other), logprob=score) for score, other in pairs]
    return TokenLogprob(token_id=int(token), logprob=logprob, top=others)


def _weights(shifted: Tensor) -> Tensor:
    return (shifted.exp() * _UNIT).long()


def _scores(shifted: Tensor, tokens: Tensor, alternatives: int) -> list[Tensor]:
    """The log-probabilities of each row's token and of its likeliest ones, then the likeliest ones' ids."""
    ids = tokens[:, None]
    if alternatives:
        # No logit is above 0, so its bits without the sign rank it. The id settles ties.
        every_id = torch.arange(shifted.shape[1], device=shifted.device)
        ranks = ((shifted.view(torch.int32).long() & 0x7FFFFFFF) << 32) + every_id
        ids = torch.cat([ids, ranks.topk(alternatives, largest=False).indices], dim=1)
    totals = _weights(shifted).sum(1, keepdim=True).double() / _UNIT
    return [shifted.gather(1, ids) - totals.log().float(), ids[:, 1:]]


def _penalized(logits: Tensor, queries: list[Query], penalties: Penalties) -> Tensor:
    table = [
        (row, query.sequence_id, query.sampling.repetition_penalty)
        for row, query in enumerate(queries)
        if query.chooses and query.sequence_id in penalties
    ]
    if not table:
        return logits
    rows, sequence_ids, factors = upload(np.array(table, np.float64), logits.device).T
    rows, sequence_ids = rows.long(), sequence_ids.long()
    is_repeated = penalties.is_repeated.index_select(0, sequence_ids)
    offsets = penalties.offsets.index_select(0, sequence_ids)
    changes = {
        index * logits.shape[1] + token: offset
        for index, (row, sequence_id, _) in enumerate(table)
        for token, offset in penalties.offsets_after(sequence_id, queries[row].drafted).items()
    }
    if changes:
        entries = upload(np.array(list(changes)), logits.device)
        is_repeated.view(-1).index_fill_(0, entries, True)
        offsets.view(-1).index_copy_(0, entries, upload(np.array(list(changes.values()), np.float32), logits.device))
    factors = torch.where(is_repeated, factors.float()[:, None], 1)
    values = logits.index_select(0, rows)
    values = torch.where(values > 0, values / factors, values * factors)
    return logits.index_copy(0, rows, values + offsets)


def _masked(logits: Tensor, queries: list[Query]) -> Tensor:
    masks = {
        row: allowed
        for row, query in enumerate(queries)
        if query.chooses and (allowed := query.allowed_tokens(logits.shape[1])) is not None
    }
    if not masks:
        return logits
    rows, allowed_rows = (upload(np.array(list(part)), logits.device) for part in (masks, masks.values()))
    return logits.index_copy(0, rows, logits.index_select(0, rows).where(allowed_rows, -torch.inf))


def _choose(logits: Tensor, queries: list[Query]) -> Tensor:
    highest, tokens = logits.max(dim=1, keepdim=True)  # the lowest id among equals
    drawn = {
        row: query for row, query in enumerate(queries) if query.chooses and query.sampling.temperature >= GREEDY_BELOW
    }
    if not drawn:
        return tokens[:, 0]
    vocabulary = logits.shape[1]
    table = np.array(
        [
            (
                row,
                min(query.sampling.temperature, HOTTEST),
                min(query.sampling.top_k or vocabulary, vocabulary),
                query.sampling.top_p,
                query.sampling.min_p,
                query.draw(),
            )
            for row, query in drawn.items()
        ]
    )
    rows, temperature, top_k, top_p, min_p, points = upload(table, logits.device).T[:, :, None]
    rows = rows[:, 0].long()
    shifted = logits.index_select(0, rows) - highest.index_select(0, rows)
    weights = _weights(shifted / temperature.float())
    floor = (min_p * _UNIT).long()
    if any(query.sampling.top_k or query.sampling.top_p < 1 for query in drawn.values()):
        # Tokens that tie stay or go together.
        descending = shifted.sort(descending=True).values
        kth = descending.gather(1, top_k.long() - 1)
        weights *= shifted >= kth
        ranked = _weights(descending / temperature.float()) * (descending >= kth)
        floor = floor.maximum(ranked.gather(1, _passing(ranked, top_p)) * (top_p < 1))
    return tokens.index_copy(0, rows, _passing(weights * (weights >= floor), points))[:, 0]


def _passing(weights: Tensor, shares: Tensor) -> Tensor:
    """Where each row's running sum first passes that share of its total."""
    sums = weights.cumsum(1)
    points = (sums[:, -1:] * shares).long().minimum(sums[:, -1:] - 1)
    return torch.searchsorted(sums, points, right=True).clamp_(max=weights.shape[1] - 1)  # a row may be NaN
