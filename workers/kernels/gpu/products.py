"""Dense and grouped products. One program takes each sum from its first term to its last."""

import triton
import triton.language as tl


@triton.jit
def _dot_tile(
    rows: tl.tensor,
    row_ids: tl.tensor,
    present: tl.tensor,
    matrix: tl.tensor,
    columns: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """rows[row_ids] @ matrix[columns].T. Columns past the matrix's end wrap around, which spares a mask."""
    terms = tl.arange(0, DEPTH)
    left = rows + row_ids.to(tl.int64)[:, None] * INPUTS + terms[None, :]
    right = matrix + (columns % OUTPUTS).to(tl.int64)[None, :] * INPUTS + terms[:, None]
    sums = tl.zeros((row_ids.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        if INPUTS % DEPTH == 0:
            inputs = tl.load(left, present[:, None], 0.0)
            weights = tl.load(right)
        else:
            inputs = tl.load(left, present[:, None] & (terms[None, :] < INPUTS - start), 0.0)
            weights = tl.load(right, terms[:, None] < INPUTS - start, 0.0)
        sums = tl.dot(inputs, weights, sums, input_precision="ieee")
        left += DEPTH
        right += DEPTH
    return sums


@triton.jit
def _quantized_dot_tile(
    rows: tl.tensor,
    row_ids: tl.tensor,
    present: tl.tensor,
    matrix: tl.tensor,
    columns: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    FLOATS: tl.constexpr,
) -> tl.tensor:
    """As `_dot_tile`. DEPTH divides GROUP, so each dot is over exact levels, and its result takes one scale."""
    FIELDS: tl.constexpr = 32 // BITS
    ROW_WORDS: tl.constexpr = (INPUTS // FIELDS + INPUTS // GROUP + 3) // 4 * 4
    left = rows + row_ids.to(tl.int64)[:, None] * INPUTS + tl.arange(0, DEPTH)[None, :]
    starts = matrix + (columns % OUTPUTS).to(tl.int64) * ROW_WORDS
    right = starts[:, None] + tl.arange(0, DEPTH // FIELDS)[None, :]
    sums = tl.zeros((row_ids.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inputs = tl.load(left, present[:, None], 0.0)
        groups = tl.load(starts + INPUTS // FIELDS + start // GROUP)
        levels = (tl.load(right)[:, :, None] >> (tl.arange(0, FIELDS) * BITS)[None, None, :]) & ((1 << BITS) - 1)
        levels = tl.reshape(levels, (columns.shape[0], DEPTH))
        if FLOATS:  # in a float16's bits, where it is too small by a power of two; this needs no FP8 hardware
            sign, rest = levels >> (BITS - 1), levels & ((1 << (BITS - 1)) - 1)
            small = ((sign << 15) | (rest << (7 if BITS == 8 else 9))).to(tl.int16).to(tl.float16, bitcast=True)
            weights = small * (256.0 if BITS == 8 else 16384.0)
            scales = groups
        else:
            weights = levels - (groups & 255)[:, None]
            scales = groups & -256
        block = tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), input_precision="ieee")
        sums = tl.fma(block, tl.broadcast_to(scales.to(tl.float32, bitcast=True)[None, :], block.shape), sums)
        left += DEPTH
        right += DEPTH // FIELDS
    return sums


@triton.jit
def _store_tile(
    out: tl.tensor, row_ids: tl.tensor, present: tl.tensor, columns: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr
) -> None:
    addresses = out + row_ids.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    tl.store(addresses, values.to(out.dtype.element_ty), present[:, None] & (columns[None, :] < WIDTH))


@triton.jit(do_not_specialize=["tokens"])
def linear(
    rows: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    FLOATS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The grid's last axis goes over the heads. Only a plain matrix has several."""
    token_ids, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    row_ids, present = token_ids * HEADS + head, token_ids < tokens
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if BITS:
        sums = _quantized_dot_tile(rows, row_ids, present, matrix, columns, OUTPUTS, INPUTS, DEPTH, BITS, GROUP, FLOATS)
    else:
        own = matrix + head.to(tl.int64) * (OUTPUTS * INPUTS)
        sums = _dot_tile(rows, row_ids, present, own, columns, OUTPUTS, INPUTS, DEPTH)
    if bias is not None:
        sums += tl.load(bias + columns % OUTPUTS)[None, :]
    _store_tile(out, row_ids, present, columns, sums, OUTPUTS)


@triton.jit(do_not_specialize=["tokens", "out_rows"])
def group_pairs(
    ids: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    out_rows: tl.tensor,
    TOP_K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Program e lists expert e's pairs in members[e], each as (its token, its row of the output), and counts them."""
    expert = tl.program_id(0)
    members += expert * tokens * 2
    count = 0
    placed = 0
    for start in range(0, tokens * TOP_K, CHUNK):
        pairs = start + tl.arange(0, CHUNK)
        chosen = tl.load(ids + pairs, pairs < tokens * TOP_K, -1)
        served = (chosen >= 0).to(tl.int32)
        places = placed + tl.cumsum(served, 0) - 1
        # The ids may come from the network, so no index that follows from them leaves its tensor.
        own = (chosen == expert) & (places < out_rows)
        ranks = count + tl.cumsum(own.to(tl.int32), 0) - 1
        own = own & (ranks < tokens)
        tl.store(members + 2 * ranks, pairs // TOP_K, own)
        tl.store(members + 2 * ranks + 1, places, own)
        count += tl.sum(own.to(tl.int32), 0)
        placed += tl.sum(served, 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots"])
def grouped(
    rows: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    slots: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    GATED: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    FLOATS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each expert's pairs times its matrix. The host launches for the most tiles that the pairs could fill.

    A GATED product reads tokens' rows, and its matrix alternates gate and up. Any other reads pairs' rows.
    """
    experts = tl.arange(0, PADDED_EXPERTS)
    tiles = (tl.load(counts + experts, experts < EXPERTS, 0) + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(1)
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    ranks = (tl.program_id(1) - tl.sum(tl.where(earlier, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    present = ranks < tl.load(counts + expert)
    members += (expert * tokens + ranks) * 2
    places = tl.load(members + 1, present, 0)

    slot = tl.load(slots + expert)
    if slot < -1:  # LATER
        return
    matrix = matrices + tl.maximum(slot, 0).to(tl.int64) * SLOT_STRIDE
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row_ids = tl.load(members, present, 0) if GATED else places
    if BITS:
        sums = _quantized_dot_tile(rows, row_ids, present, matrix, columns, OUTPUTS, INPUTS, DEPTH, BITS, GROUP, FLOATS)
    else:
        sums = _dot_tile(rows, row_ids, present, matrix, columns, OUTPUTS, INPUTS, DEPTH)
    if biases is not None:
        places_of_biases = columns % OUTPUTS // 2 + columns % 2 * (OUTPUTS // 2) if GATED else columns % OUTPUTS
        sums += tl.load(biases + tl.maximum(slot, 0).to(tl.int64) * BIAS_STRIDE + places_of_biases)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (ROWS, COLUMNS // 2, 2)))
        halves = tl.program_id(0) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        steep = gate
        if LIMIT > 0:
            gate, up = (
                tl.where(gate > LIMIT, LIMIT, gate),
                tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1,
            )
            steep = gate * ALPHA
        _store_tile(out, places, present, halves, gate / (1 + tl.exp(tl.minimum(-steep, 88.0))) * up, OUTPUTS // 2)
    else:
        _store_tile(out, places, present, columns, tl.where(slot < 0, float("nan"), sums), OUTPUTS)
