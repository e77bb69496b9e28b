"""Dense and grouped matrix multiplications, and the rounding of rows to FP8."""

import triton
import triton.language as tl

from moesaic.workers.kernels import formats
from moesaic.workers.kernels.gpu.dots import dot_tile

_FP8_STEP = tl.constexpr(1 / formats.FP8_MOST)
_FP8_LEAST_SCALE = tl.constexpr(formats.FP8_LEAST_SCALE)


@triton.jit
def _store_tile(
    out: tl.tensor, row_ids: tl.tensor, present: tl.tensor, columns: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr
) -> None:
    addresses = out + row_ids.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    tl.store(addresses, values.to(out.dtype.element_ty), present[:, None] & (columns[None, :] < WIDTH))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["device_count"])
def to_fp8(
    rows: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    device_count: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> None:
    """As `quantized.to_fp8`, for the first `count` rows, or as many as `device_count` says."""
    GROUPS: tl.constexpr = WIDTH // GROUP
    WORDS: tl.constexpr = (WIDTH // 4 + GROUPS + 3) // 4 * 4
    groups = tl.arange(0, PADDED_GROUPS)
    columns, inside = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :], groups[:, None] < GROUPS
    if device_count is not None:
        count = tl.load(device_count).to(tl.int32)
    for row in range(tl.program_id(0), count, tl.num_programs(0)):
        values = tl.load(rows + tl.cast(row, tl.int64) * WIDTH + columns, inside, 0.0).to(tl.float32)
        scales = tl.maximum(tl.max(tl.abs(values), 1) * _FP8_STEP, _FP8_LEAST_SCALE)
        levels = tl.div_rn(values, tl.broadcast_to(scales[:, None], values.shape)).to(tl.float8e4nv)
        words = out + tl.cast(row, tl.int64) * WORDS
        tl.store(words.to(tl.pointer_type(tl.float8e4nv)) + columns, levels, inside)
        tl.store(words + WIDTH // 4 + groups, scales.to(tl.int32, bitcast=True), groups < GROUPS)


@triton.jit(do_not_specialize=["tokens", "shares"])
def linear(
    rows: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    shares: tl.tensor,
    HEADS: tl.constexpr,
    PART: tl.constexpr,
    FORM: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The grid is (rows, columns, heads or shares).

    A sum is cut every PART inputs, and its parts are added first to last. With one share, a program does that itself.
    With a share for each part, they go to `parts`, [shares, T, OUTPUTS], for `add_parts`: the arithmetic is the same.
    """
    token_ids = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    present = token_ids < tokens
    head = tl.program_id(2) if HEADS > 1 else 0
    row_ids = tl.minimum(token_ids, tokens - 1) * HEADS + head
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    own = head * OUTPUTS + columns % OUTPUTS
    STACKED: tl.constexpr = HEADS * OUTPUTS
    if PART >= INPUTS:
        sums = dot_tile(rows, row_ids, matrix, own, 0, INPUTS, STACKED, INPUTS, DEPTH, FORM, 1, STAGES)
    else:
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for part in range(tl.program_id(2), tl.cdiv(INPUTS, PART), shares):
            end = tl.minimum(part * PART + PART, INPUTS)
            sums += dot_tile(rows, row_ids, matrix, own, part * PART, end, STACKED, INPUTS, DEPTH, FORM, 1, STAGES)
        if shares > 1:
            _store_tile(parts, tl.program_id(2) * tokens + row_ids, present, columns, sums, OUTPUTS)
            return
    if bias is not None:
        sums += tl.load(bias + columns % OUTPUTS)[None, :]
    _store_tile(out, row_ids, present, columns, sums, OUTPUTS)


@triton.jit
def add_parts(
    parts: tl.tensor, bias: tl.tensor, out: tl.tensor, PARTS: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """The grid is (token, columns)."""
    token, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((COLUMNS,), tl.float32)
    for part in tl.static_range(PARTS):
        sums += tl.load(parts + (part * tl.num_programs(0) + token) * OUTPUTS + columns, columns < OUTPUTS, 0.0)
    if bias is not None:
        sums += tl.load(bias + columns, columns < OUTPUTS, 0.0)
    tl.store(out + token * OUTPUTS + columns, sums.to(out.dtype.element_ty), columns < OUTPUTS)


@triton.jit(do_not_specialize=["room", "out_rows"], do_not_specialize_on_alignment=["slots"])
def group_pairs(
    ids: tl.tensor,
    blobs: tl.tensor,
    slots: tl.tensor,
    call: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    addresses: tl.tensor,
    room: tl.tensor,
    out_rows: tl.tensor,
    BLOB_BYTES: tl.constexpr,
    TOP_K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Program e lists expert e's pairs in members[e], each as (its token, its row of the output), and counts them.

    It also writes the address of the expert's weights, negated if it is ABSENT. `ids` has `room` rows. If there is a
    `call`, as `DeviceCall` describes it, that gives the number of tokens and the table.
    """
    expert = tl.program_id(0)
    if call is None:
        tokens, start_of_blobs, slot = room, blobs.to(tl.int64), tl.load(slots + expert)
    else:
        tokens, start_of_blobs = tl.load(call).to(tl.int32), tl.load(call + 2)
        slot = tl.load(tl.load(call + 3).to(tl.pointer_type(tl.int32)) + expert, tokens > 0, 0)
    members += expert * room * 2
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
    tl.store(counts + expert, tl.where(slot < -1, 0, count))  # LATER
    tl.store(addresses + expert, tl.where(slot < 0, -start_of_blobs, start_of_blobs + slot.to(tl.int64) * BLOB_BYTES))


@triton.jit(do_not_specialize=["room"])
def order_rows(
    rows: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    addresses: tl.tensor,
    out: tl.tensor,
    room: tl.tensor,
    ORDER_AT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Copies each pair's row to its place in `out`, in its expert's order. The grid is (expert, columns)."""
    expert, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    count = tl.load(counts + expert)
    order = (tl.abs(tl.load(addresses + expert)) + ORDER_AT).to(tl.pointer_type(tl.int32))
    # An ABSENT expert's address is that of any slot, which may hold anything.
    sources = tl.minimum(tl.load(order + columns, (columns < WIDTH) & (count > 0), 0).to(tl.uint32), WIDTH - 1)
    for first in range(0, count, ROWS):
        ranks = first + tl.arange(0, ROWS)
        pairs = members + (expert * room + tl.minimum(ranks, count - 1)) * 2
        values = tl.load(rows + tl.load(pairs).to(tl.int64)[:, None] * WIDTH + sources.to(tl.int32)[None, :])
        _store_tile(out, tl.load(pairs + 1), ranks < count, columns, values, WIDTH)


@triton.jit(do_not_specialize=["room"])
def grouped(
    rows: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    addresses: tl.tensor,
    out: tl.tensor,
    room: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    MATRIX_AT: tl.constexpr,
    BIASES_AT: tl.constexpr,
    READS_PAIRS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    FORM: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each expert's pairs times its matrix. Any number of programs share out the tiles that the pairs fill.

    `rows` has one for each token, or with READS_PAIRS for each pair. With a gated ACTIVATION, the matrix alternates
    gate and up. MATRIX_AT and BIASES_AT are offsets into an expert's bytes. The latter is 0 without biases.
    """
    GATED: tl.constexpr = ACTIVATION != "" and ACTIVATION != "relu2"
    TURNS: tl.constexpr = 2 if GATED else 1
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    ELEMENT: tl.constexpr = tl.int32 if FORM.bits else out.dtype.element_ty
    experts = tl.arange(0, PADDED_EXPERTS)
    tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), ROWS)
    ends = tl.cumsum(tiles, 0)
    for tile in tl.range(tl.program_id(0), tl.sum(tiles, 0) * ACROSS, tl.num_programs(0), disable_licm=True):
        earlier = ends <= tile // ACROSS
        expert = tl.sum(earlier.to(tl.int32), 0)
        ranks = (tile // ACROSS - tl.max(tl.where(earlier, ends, 0), 0)) * ROWS + tl.arange(0, ROWS)
        count = tl.load(counts + expert)
        pairs = members + (expert * room + tl.minimum(ranks, count - 1)) * 2  # a tile's spare rows repeat the last
        address = tl.load(addresses + expert)
        blob = tl.multiple_of(tl.abs(address).to(tl.pointer_type(tl.int8)), 16)
        matrix = (blob + MATRIX_AT).to(tl.pointer_type(ELEMENT))
        columns = tile % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
        row_ids = tl.load(pairs + 1 if READS_PAIRS else pairs)
        sums = dot_tile(
            rows, row_ids, matrix, columns % OUTPUTS, 0, INPUTS, OUTPUTS, INPUTS, DEPTH, FORM, TURNS, STAGES
        )
        if BIASES_AT:
            own = columns % OUTPUTS // 2 + columns % 2 * (OUTPUTS // 2) if GATED else columns % OUTPUTS
            sums += tl.load((blob + BIASES_AT).to(tl.pointer_type(tl.float32)) + own)[None, :]
        places = tl.load(pairs + 1)
        if GATED:
            halves = tile % ACROSS * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
            _store_tile(out, places, ranks < count, halves, _activate(sums, ACTIVATION, LIMIT, ALPHA), OUTPUTS // 2)
        elif ACTIVATION == "relu2":
            _store_tile(out, places, ranks < count, columns, tl.where(sums < 0, 0.0, sums * sums), OUTPUTS)
        else:
            _store_tile(out, places, ranks < count, columns, tl.where(address < 0, float("nan"), sums), OUTPUTS)


@triton.jit
def _activate(sums: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr) -> tl.tensor:
    gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
    if LIMIT > 0:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    steep = gate
    if ACTIVATION == "gpt_oss":
        steep = gate * ALPHA
        up += 1
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2x), and the first factor is 2 * sqrt(2 / pi)
        steep = 1.5957691216 * gate * (1 + 0.044715 * gate * gate)
    return gate / (1 + tl.exp(tl.minimum(-steep, 88.0))) * up
