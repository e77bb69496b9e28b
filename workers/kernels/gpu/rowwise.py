"""The operations on one token's row. The first axis of every grid goes over the tokens."""

import triton
import triton.language as tl

from moesaic.workers.kernels.gpu.int8_cache import part_bytes, store_part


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
def norm_runs(
    rows: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    limit: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    LENGTH: tl.constexpr,
    PADDED_LENGTH: tl.constexpr,
) -> None:
    """Normalizes one run of a row in place if there is a `weight`, and clips it."""
    columns = tl.arange(0, PADDED_LENGTH)
    places = rows + tl.program_id(0).to(tl.int64) * WIDTH + FIRST + tl.program_id(1) * LENGTH + columns
    run = tl.load(places, columns < LENGTH, 0.0)
    if weight is not None:
        run *= tl.rsqrt(tl.sum(run * run, 0) / LENGTH + eps) * tl.load(weight + columns, columns < LENGTH, 0.0)
    tl.store(places, tl.where(run > limit, limit, tl.where(run < -limit, -limit, run)), columns < LENGTH)


@triton.jit
def _rotate(
    sources: tl.tensor,
    targets: tl.tensor,
    rotations: tl.tensor,
    present: tl.tensor,
    ROTARY: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """The first four have an entry for each head."""
    if ROTARY < DIM:
        dims = tl.arange(0, PADDED_DIM)[None, :]
        still = present[:, None] & (dims >= ROTARY) & (dims < DIM)
        tl.store(targets[:, None] + dims, tl.load(sources[:, None] + dims, still).to(targets.dtype.element_ty), still)
    halves = tl.arange(0, PADDED_DIM // 2)[None, :]
    inside = present[:, None] & (halves < ROTARY // 2)
    lows, low_targets, cosines = sources[:, None] + halves, targets[:, None] + halves, rotations[:, None] + halves
    cos, sin = tl.load(cosines, inside, 0.0), tl.load(cosines + ROTARY // 2, inside, 0.0)
    low, high = tl.load(lows, inside, 0.0), tl.load(lows + ROTARY // 2, inside, 0.0)
    tl.store(low_targets, (low * cos - high * sin).to(targets.dtype.element_ty), inside)
    tl.store(low_targets + ROTARY // 2, (high * cos + low * sin).to(targets.dtype.element_ty), inside)


@triton.jit
def _rotated(
    sources: tl.tensor,
    rotations: tl.tensor,
    present: tl.tensor,
    ROTARY: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tensor:
    """What `_rotate` would store, in float32 and padded with zeros."""
    HALF: tl.constexpr = ROTARY // 2
    dims = tl.arange(0, PADDED_DIM)[None, :]
    turns = present[:, None] & (dims < ROTARY)
    own = tl.load(sources[:, None] + dims, present[:, None] & (dims < DIM), 0.0)
    partner = tl.load(sources[:, None] + (dims + HALF) % ROTARY, turns, 0.0)
    cosines = rotations[:, None] + dims % HALF
    cos, sin = tl.load(cosines, turns, 1.0), tl.load(cosines + HALF, turns, 0.0)
    return own * cos + tl.where(dims < HALF, -partner, partner) * sin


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
    ROTARY: tl.constexpr,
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
    _rotate(sources, targets, rotations + tl.load(positions + owners, real, 0) * ROTARY, real, ROTARY, DIM, PADDED_DIM)

    tokens = first + tl.arange(0, TOKENS)
    present = tokens < count
    slot = tl.load(slots + tokens, present, 0).to(tl.int64)
    keys = qkv + ((tokens * (GROUP + 2) + GROUP) * KV_HEADS + kv_head) * DIM
    rotation = rotations + tl.load(positions + tokens, present, 0) * ROTARY
    dims = tl.arange(0, PADDED_DIM)[None, :]
    inside = present[:, None] & (dims < DIM)
    values = tl.load(keys[:, None] + KV_HEADS * DIM + dims, inside, 0.0)
    part = (slot // BLOCK * KV_HEADS + kv_head) * 2
    if cache.dtype.element_ty == tl.int8:
        parts = cache + part * part_bytes(DIM, BLOCK)
        store_part(parts, slot % BLOCK, _rotated(keys, rotation, present, ROTARY, DIM, PADDED_DIM), present, DIM, BLOCK)
        store_part(parts + part_bytes(DIM, BLOCK), slot % BLOCK, values, present, DIM, BLOCK)
    else:
        places = cache + (part * BLOCK + slot % BLOCK) * DIM
        _rotate(keys, places, rotation, present, ROTARY, DIM, PADDED_DIM)
        tl.store(places[:, None] + BLOCK * DIM + dims, values.to(cache.dtype.element_ty), inside)


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def rope_latent(
    queries: tl.tensor,
    latents: tl.tensor,
    weight: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    rotated: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    PADDED_ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, heads, one = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_HEADS), tl.arange(0, 1)
    rotation, places = rotations + tl.load(positions + token) * ROTARY, (token * HEADS + heads) * ROTARY
    _rotate(queries + places, rotated + places, rotation + 0 * heads, heads < HEADS, ROTARY, ROTARY, PADDED_ROTARY)

    source = latents + token * (RANK + ROTARY)
    slot = tl.load(slots + token).to(tl.int64)
    dims = tl.arange(0, PADDED_RANK)
    latent = tl.load(source + dims, dims < RANK, 0.0)
    normed = latent * tl.rsqrt(tl.sum(latent * latent, 0) / RANK + eps) * tl.load(weight + dims, dims < RANK, 0.0)
    if cache.dtype.element_ty == tl.int8:
        parts = cache + slot // BLOCK * (part_bytes(RANK, BLOCK) + part_bytes(ROTARY, BLOCK)) + one
        key = _rotated(source + RANK + one, rotation + one, one == 0, ROTARY, ROTARY, PADDED_ROTARY)
        store_part(parts, slot % BLOCK + one, normed[None, :], one == 0, RANK, BLOCK)
        store_part(parts + part_bytes(RANK, BLOCK), slot % BLOCK + one, key, one == 0, ROTARY, BLOCK)
    else:
        target = cache + slot * (RANK + ROTARY)
        _rotate(source + RANK + one, target + RANK + one, rotation + one, one == 0, ROTARY, ROTARY, PADDED_ROTARY)
        tl.store(target + dims, normed.to(cache.dtype.element_ty), dims < RANK)


@triton.jit
def _best(merits: tl.tensor, among: tl.tensor) -> tl.tuple:
    """The highest merit, and the lowest index that has it."""
    highest, indices = tl.max(tl.where(among, merits, float("-inf")), 0), tl.arange(0, merits.shape[0])
    return highest, tl.min(tl.where(among & (merits == highest), indices, merits.shape[0]), 0)


@triton.jit
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZES: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """As `formats.Routing` says. Even NaNs give valid ids, all different."""
    token, experts = tl.program_id(0), tl.arange(0, PADDED_EXPERTS)
    allowed = experts < EXPERTS
    row = tl.load(logits + token * EXPERTS + experts, allowed, float("-inf"))
    if SIGMOID:
        scores = 1 / (1 + tl.exp(tl.minimum(-row, 88.0)))
        merits = scores
    else:
        scores = tl.exp(row - tl.max(row, 0))
        merits = row
    if bias is not None:
        merits += tl.load(bias + experts, allowed, 0.0)
    merits = tl.where(merits == merits, merits, float("-inf"))

    if TOP_GROUPS < GROUPS:
        SIZE: tl.constexpr = EXPERTS // GROUPS
        totals = tl.full((PADDED_EXPERTS,), float("-inf"), tl.float32)  # of each expert's group
        for group in range(GROUPS):
            total, best = _best(merits, experts // SIZE == group)
            if SIGMOID and SIZE > 1:
                second, _second = _best(merits, (experts // SIZE == group) & (experts != best))
                total += second
            totals = tl.where(experts // SIZE == group, total, totals)
        left = allowed
        for _group in range(TOP_GROUPS):
            _total, member = _best(totals, left)
            left &= experts // SIZE != member // SIZE
        allowed &= ~left

    ranks = tl.full((PADDED_EXPERTS,), TOP_K, tl.int32)
    for rank in range(TOP_K):
        _merit, picked = _best(merits, allowed & (ranks == TOP_K))
        ranks = tl.where(experts == picked, rank, ranks)
    chosen = ranks < TOP_K
    if NORMALIZES:
        scores /= tl.sum(tl.where(chosen, scores, 0.0), 0) + 1e-20
    elif not SIGMOID:
        scores /= tl.sum(scores, 0)
    tl.store(ids + token * TOP_K + ranks, experts, chosen)
    tl.store(weights + token * TOP_K + ranks, scores * SCALE, chosen)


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
