"""The operations on one token's row. The first axis of every grid goes over the tokens."""

import triton
import triton.language as tl


@triton.jit
def add_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED_WIDTH)
    offsets, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(residual + offsets, inside, 0.0) + tl.load(delta + offsets, inside, 0.0) * scale
    tl.store(residual + offsets, row, inside)
    normed = row * tl.rsqrt(tl.sum(row * row, 0) / WIDTH + eps) * tl.load(weight + columns, inside, 0.0)
    tl.store(out + offsets, normed.to(out.dtype.element_ty), inside)


@triton.jit
def _rotate(
    sources: tl.tensor,
    targets: tl.tensor,
    rotations: tl.tensor,
    present: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """The first four have an entry for each head."""
    halves = tl.arange(0, PADDED_DIM // 2)[None, :]
    inside = present[:, None] & (halves < DIM // 2)
    sources, targets, rotations = sources[:, None] + halves, targets[:, None] + halves, rotations[:, None] + halves
    cos, sin = tl.load(rotations, inside, 0.0), tl.load(rotations + DIM // 2, inside, 0.0)
    low, high = tl.load(sources, inside, 0.0), tl.load(sources + DIM // 2, inside, 0.0)
    tl.store(targets, (low * cos - high * sin).to(targets.dtype.element_ty), inside)
    tl.store(targets + DIM // 2, (high * cos + low * sin).to(targets.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["positions", "slots"])
def rope(
    qkv: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    queries: tl.tensor,
    count: tl.tensor,
    TOKENS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one KV head, and its group of queries, for TOKENS of the `count` tokens."""
    first, kv_head = tl.program_id(0).to(tl.int64) * TOKENS, tl.program_id(1)
    rows = tl.arange(0, TOKENS * PADDED_GROUP)
    owners, heads = first + rows // PADDED_GROUP, kv_head * GROUP + rows % PADDED_GROUP
    real = (owners < count) & (rows % PADDED_GROUP < GROUP)
    sources = qkv + (owners * KV_HEADS * (GROUP + 2) + heads) * DIM
    targets = queries + (owners * KV_HEADS * GROUP + heads) * DIM
    _rotate(sources, targets, rotations + tl.load(positions + owners, real, 0) * DIM, real, DIM, PADDED_DIM)

    tokens = first + tl.arange(0, TOKENS)
    present = tokens < count
    slot = tl.load(slots + tokens, present, 0).to(tl.int64)
    keys = qkv + ((tokens * (GROUP + 2) + GROUP) * KV_HEADS + kv_head) * DIM
    places = cache + ((slot // BLOCK * KV_HEADS + kv_head) * 2 * BLOCK + slot % BLOCK) * DIM
    _rotate(keys, places, rotations + tl.load(positions + tokens, present, 0) * DIM, present, DIM, PADDED_DIM)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    inside = present[:, None] & (dims < DIM)
    values = tl.load(keys[:, None] + KV_HEADS * DIM + dims, inside, 0.0)
    tl.store(places[:, None] + BLOCK * DIM + dims, values.to(cache.dtype.element_ty), inside)


@triton.jit
def route(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """Picks the highest logits, the lower id first among equals. Even NaNs give valid ids, all different."""
    token, experts = tl.program_id(0), tl.arange(0, PADDED_EXPERTS)
    row = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, float("-inf"))
    row = tl.where(row == row, row, float("-inf"))
    ranks = tl.full((PADDED_EXPERTS,), TOP_K, tl.int32)
    for rank in range(TOP_K):
        free = ranks == TOP_K
        highest = tl.max(tl.where(free, row, float("-inf")), 0)
        best = tl.min(tl.where(free & (row == highest), experts, PADDED_EXPERTS), 0)
        ranks = tl.where(experts == best, rank, ranks)
    chosen = ranks < TOP_K
    shares = tl.where(chosen, tl.exp(row - tl.max(row, 0)), 0.0)
    tl.store(ids + token * TOP_K + ranks, experts, chosen)
    tl.store(weights + token * TOP_K + ranks, shares / tl.sum(shares, 0), chosen)


@triton.jit(do_not_specialize_on_alignment=["order", "weights"])
def combine(
    outputs: tl.tensor,
    order: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for k in tl.static_range(TOP_K):
        output = outputs + tl.load(order + token * TOP_K + k).to(tl.int64) * WIDTH
        total += tl.load(output + columns, columns < WIDTH, 0.0).to(tl.float32) * tl.load(weights + token * TOP_K + k)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)
