"""The Triton kernels of hyper-connections and of their models' gates."""

import triton
import triton.language as tl

from moesaic.workers.kernels.hyper import reference

_STREAMS = tl.constexpr(reference.STREAMS)
_MIXING = tl.constexpr(reference.MIXING)
SUMS = tl.constexpr(32)  # of a token and a part of its streams: the matrix's outputs, and last the squares


@triton.jit(do_not_specialize=["count"])
def project_streams(
    streams: tl.tensor,
    matrix: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    LENGTH: tl.constexpr,
    TOKENS: tl.constexpr,
    PART: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The grid is (tile of the `count` tokens, part of their streams). `sums` is [token, part, SUMS]."""
    tokens, outputs = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, SUMS)
    rows = streams + tl.minimum(tokens, count - 1)[:, None] * LENGTH
    products = tl.zeros((TOKENS, SUMS), tl.float32)
    squares = tl.zeros((TOKENS, DEPTH), tl.float32)
    for first in range(tl.program_id(1) * PART, tl.minimum(tl.program_id(1) * PART + PART, LENGTH), DEPTH):
        columns = first + tl.arange(0, DEPTH)[None, :]
        values = tl.load(rows + columns)
        weights = tl.load(matrix + outputs[:, None] * LENGTH + columns, outputs[:, None] < OUTPUTS, 0.0)
        products = tl.dot(values, tl.trans(weights), products, input_precision="ieee")
        squares += values * values
    products = tl.where(outputs[None, :] == SUMS - 1, tl.sum(squares, 1)[:, None], products)
    places = (tokens[:, None] * tl.num_programs(1) + tl.program_id(1)) * SUMS + outputs[None, :]
    tl.store(sums + places, products, tokens[:, None] < count)


@triton.jit
def _sigmoid(logits: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-logits, 88.0)))


@triton.jit
def read_streams(
    streams: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    norm: tl.tensor,
    mixing: tl.tensor,
    rows: tl.tensor,
    norm_eps: tl.tensor,
    eps: tl.tensor,
    ROUNDS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    PADDED_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """The grid is (token, job). Job 0 makes the token's row, and any job 1 its mixing."""
    token, outputs, parts = tl.program_id(0).to(tl.int64), tl.arange(0, SUMS), tl.arange(0, PADDED_PARTS)[:, None]
    totals = tl.sum(tl.load(sums + (token * PARTS + parts) * SUMS + outputs[None, :], parts < PARTS, 0.0), 0)
    factor = tl.rsqrt(tl.sum(tl.where(outputs == SUMS - 1, totals, 0.0), 0) / (_STREAMS * WIDTH) + norm_eps)
    logits = totals * factor * tl.load(scales + outputs, outputs < OUTPUTS, 0.0)
    logits += tl.load(biases + outputs, outputs < OUTPUTS, 0.0)
    if tl.program_id(1) == 0:
        shares, columns = _sigmoid(logits) + eps, tl.arange(0, PADDED_WIDTH)
        row = tl.zeros((PADDED_WIDTH,), tl.float32)
        for stream in tl.static_range(_STREAMS):
            own = tl.load(streams + (token * _STREAMS + stream) * WIDTH + columns, columns < WIDTH, 0.0)
            row += own * tl.sum(tl.where(outputs == stream, shares, 0.0), 0)
        row *= tl.rsqrt(tl.sum(row * row, 0) / WIDTH + norm_eps) * tl.load(norm + columns, columns < WIDTH, 0.0)
        tl.store(rows + token * WIDTH + columns, row.to(rows.dtype.element_ty), columns < WIDTH)
    elif mixing is not None:
        is_share = (outputs >= _STREAMS) & (outputs < 2 * _STREAMS)
        tl.store(mixing + token * _MIXING + outputs - _STREAMS, 2 * _sigmoid(logits), is_share)
        places = tl.arange(0, _STREAMS * _STREAMS)
        is_own = outputs[None, :] == places[:, None] + 2 * _STREAMS
        square = tl.reshape(tl.sum(tl.where(is_own, logits[None, :], 0.0), 1), (_STREAMS, _STREAMS))
        square = tl.exp(square - tl.max(square, 1)[:, None])
        square = square / tl.sum(square, 1)[:, None] + eps
        square /= tl.sum(square, 0)[None, :] + eps
        for _round in range(1, ROUNDS):
            square /= tl.sum(square, 1)[:, None] + eps
            square /= tl.sum(square, 0)[None, :] + eps
        tl.store(mixing + token * _MIXING + _STREAMS + places, tl.reshape(square, (_STREAMS * _STREAMS,)))


@triton.jit
def write_streams(
    streams: tl.tensor,
    mixing: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is (token, run of columns)."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    targets, inside = tl.arange(0, _STREAMS)[:, None], columns < WIDTH
    own, shares = streams + token * _STREAMS * WIDTH + columns, mixing + token * _MIXING + targets
    result = tl.load(first + token * WIDTH + columns, inside, 0.0)
    if second is not None:
        result += tl.load(second + token * WIDTH + columns, inside, 0.0)
    mixed = result * tl.load(shares)
    for source in tl.static_range(_STREAMS):
        mixed += tl.load(own + source * WIDTH, inside, 0.0) * tl.load(shares + (1 + source) * _STREAMS)
    tl.debug_barrier()  # another thread may have yet to read an old stream
    tl.store(own + targets * WIDTH, mixed, inside)


@triton.jit
def _root_of_softplus(logits: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(logits))
    rounded = (1 + small) - 1
    # The quotient undoes the rounding of 1 + small, which would be most of a very negative logit's softplus.
    logarithm = tl.where(rounded == 0, small, tl.log(1 + small) * small / tl.maximum(rounded, 1e-30))
    return tl.sqrt(tl.maximum(logits, 0.0) + logarithm)


@triton.jit(do_not_specialize_on_alignment=["token_ids"])
def route_by_roots(
    logits: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    token_ids: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """Program t routes token t. Even NaNs give valid ids, all different."""
    token, ranks = tl.program_id(0), tl.arange(0, PADDED_TOP_K)
    own = logits + token * EXPERTS
    if table is None:
        experts = tl.arange(0, PADDED_EXPERTS)
        left = experts < EXPERTS
        merits = _root_of_softplus(tl.load(own + experts, left, 0.0)) + tl.load(bias + experts, left, 0.0)
        merits = tl.where(merits == merits, merits, float("-inf"))
        picked = tl.zeros((PADDED_TOP_K,), tl.int32)
        for rank in range(TOP_K):
            highest = tl.max(tl.where(left, merits, float("-inf")), 0)
            best = tl.min(tl.where(left & (merits == highest), experts, PADDED_EXPERTS), 0)
            picked = tl.where(ranks == rank, best, picked)
            left &= experts != best
        counts = (ranks < TOP_K).to(tl.int32)
    else:
        listed = table + tl.load(token_ids + token) * 2 * TOP_K + ranks
        picked, counts = tl.load(listed, ranks < TOP_K, 0), tl.load(listed + TOP_K, ranks < TOP_K, 0)
    scores = _root_of_softplus(tl.load(own + picked)) * counts.to(tl.float32)
    tl.store(ids + token * TOP_K + ranks, picked, ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, scores / (tl.sum(scores, 0) + 1e-20) * SCALE, ranks < TOP_K)
