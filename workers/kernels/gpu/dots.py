"""The inner loops of matrix multiplications, one for each form of weights.

Each returns rows[row_ids] @ matrix[columns].T over the inputs from `first` to `end`, taking DEPTH of them in a step.
`quantized.compact` gives the layout of a quantized matrix.

A tensor core can read its left operand from registers, but its right one only from shared memory. So the loops that
unpack their weights compute the transposed product, and the unpacked weights never leave the registers.
"""

import triton
import triton.language as tl

from moesaic.workers.kernels.gpu.levels import eight_bit_values, four_bit_values, load_scales, load_zeros


@triton.jit
def dot_tile(
    rows: tl.tensor,
    row_ids: tl.tensor,
    matrix: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORM: tl.constexpr,
    TURNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """The loop that suits the operands. Rows of int32 are FP8 rows. Every row id and column must exist.

    FORM is a `tiles.Layout`. The matrix is made of TURNS matrices, whose rows take turns, as do their sides.
    """
    row_ids, columns = row_ids.to(tl.int64), columns.to(tl.int64)
    if FORM.bits == 0:
        sums = _plain(rows + row_ids * INPUTS, matrix + columns * INPUTS, first, end, INPUTS, DEPTH)
    else:
        words = matrix + columns * FORM.level_words
        side_ids = columns // (TURNS * FORM.sharing_rows) * TURNS + columns % TURNS
        sides = matrix + OUTPUTS * FORM.level_words + side_ids * FORM.side_words
        if rows.dtype.element_ty == tl.int32:
            row_words = rows + row_ids * ((FORM.level_words + INPUTS // DEPTH + 3) // 4 * 4)
            sums = _fp8(row_words, words, sides, first, end, DEPTH, FORM, STAGES)
        elif FORM.rounded:
            sums = _rounded(rows + row_ids * INPUTS, words, sides, first, end, INPUTS, DEPTH, FORM)
        elif FORM.bits == 8:
            sums = _eight_bits(rows + row_ids * INPUTS, words, sides, first, end, DEPTH, FORM)
        else:
            sums = _four_bits(rows + row_ids * INPUTS, words, sides, first, end, DEPTH, FORM)
    return sums


@triton.jit
def _plain(
    rows: tl.tensor, weights: tl.tensor, first: tl.tensor, end: tl.tensor, INPUTS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    terms = tl.arange(0, DEPTH)
    sums = tl.zeros((rows.shape[0], weights.shape[0]), tl.float32)
    left, right = rows[:, None] + first + terms[None, :], weights[None, :] + first + terms[:, None]
    for start in range(first, end, DEPTH):
        if INPUTS % DEPTH == 0:
            inputs, factors = tl.load(left), tl.load(right)
        else:
            inputs = tl.load(left, terms[None, :] < INPUTS - start, 0.0)
            factors = tl.load(right, terms[:, None] < INPUTS - start, 0.0)
        sums = tl.dot(inputs, factors, sums, input_precision="ieee")
        left += DEPTH
        right += DEPTH
    return sums


@triton.jit
def _fp8(
    rows: tl.tensor,
    words: tl.tensor,
    sides: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    DEPTH: tl.constexpr,
    FORM: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """FP8 times FP8. A step is one group of the rows. A tensor core's FP8 sums keep few bits, so each step starts a
    new one, and is added to the total in float32.
    """
    terms = first + tl.arange(0, DEPTH)
    left = rows.to(tl.pointer_type(tl.float8e4nv))[:, None] + terms[None, :]
    right = words.to(tl.pointer_type(tl.float8e4nv))[None, :] + terms[:, None]
    sums = tl.zeros((rows.shape[0], words.shape[0]), tl.float32)
    for start in tl.range(first, end, DEPTH, num_stages=STAGES):  # which loads the scales ahead too
        row_scales = tl.load(rows + FORM.level_words + start // DEPTH).to(tl.float32, bitcast=True)
        # Each twice: Triton 3.6 repeats a load with fewer elements than threads in every thread that uses one.
        twice = (sides + start // FORM.group)[:, None] + tl.zeros((1, 2), tl.int32)
        scales = tl.split(tl.load(twice))[0].to(tl.float32, bitcast=True)
        sums = tl.fma(tl.dot(tl.load(left), tl.load(right)), row_scales[:, None] * scales[None, :], sums)
        left += DEPTH
        right += DEPTH
    return sums


@triton.jit
def _eight_bits(
    rows: tl.tensor,
    words: tl.tensor,
    sides: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    DEPTH: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """DEPTH divides a group, so each step multiplies exact levels, and its result takes one scale."""
    terms = first + tl.arange(0, DEPTH)
    left, right = words.to(tl.pointer_type(tl.uint8))[:, None] + terms[None, :], rows[None, :] + terms[:, None]
    sums = tl.zeros((words.shape[0], rows.shape[0]), tl.float32)
    for start in range(first, end, DEPTH):
        weights = eight_bit_values(tl.load(left), load_zeros(sides, start // FORM.group, FORM)[:, None], FORM)
        scales = load_scales(sides, start // FORM.group, FORM)
        block = tl.dot(weights.to(rows.dtype.element_ty), tl.load(right), input_precision="ieee")
        sums = tl.fma(block, tl.broadcast_to(scales[:, None], block.shape), sums)
        left += DEPTH
        right += DEPTH
    return tl.trans(sums)


@triton.jit
def _four_bits(
    rows: tl.tensor,
    words: tl.tensor,
    sides: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    DEPTH: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Groups are often shorter than a step, so each weight is scaled, and rounded to the dtype, as it is unpacked."""
    COLUMNS: tl.constexpr = words.shape[0]
    DTYPE: tl.constexpr = rows.dtype.element_ty
    RUN: tl.constexpr = min(FORM.group & -FORM.group, DEPTH)  # inputs that surely share a scale
    left = words.to(tl.pointer_type(tl.uint8))[:, None] + first // 2 + tl.arange(0, DEPTH // 2)[None, :]
    right = rows[None, :] + first + tl.arange(0, DEPTH)[:, None]
    runs = tl.arange(0, DEPTH // RUN) * RUN
    sums = tl.zeros((COLUMNS, rows.shape[0]), tl.float32)
    for start in range(first, end, DEPTH):
        octets = tl.reshape(tl.load(left), (COLUMNS, DEPTH // RUN, RUN // 2))
        groups = (start + runs[None, :]) // FORM.group
        values = four_bit_values(octets, load_zeros(sides[:, None], groups, FORM)[:, :, None, None], DTYPE, FORM)
        weights = values.to(DTYPE) * load_scales(sides[:, None], groups, FORM).to(DTYPE)[:, :, None, None]
        sums = tl.dot(tl.reshape(weights, (COLUMNS, DEPTH)), tl.load(right), sums, input_precision="ieee")
        left += DEPTH // 2
        right += DEPTH
    if FORM.scales == "e4m3":  # NVFP4's weights are exact in any dtype, as long as its factor is left out of them
        sums *= tl.load(sides + FORM.scale_words).to(tl.float32, bitcast=True)[:, None]
    return tl.trans(sums)


@triton.jit
def _rounded(
    rows: tl.tensor,
    words: tl.tensor,
    sides: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Each weight is scaled in float32 and then rounded. The steps are a plain matrix's, so the last may be short."""
    COLUMNS: tl.constexpr = words.shape[0]
    DTYPE: tl.constexpr = rows.dtype.element_ty
    RUN: tl.constexpr = min(FORM.group & -FORM.group, DEPTH)
    PER_BYTE: tl.constexpr = 8 // FORM.bits
    terms, places = tl.arange(0, DEPTH), tl.arange(0, DEPTH // PER_BYTE)
    left = words.to(tl.pointer_type(tl.uint8))[:, None] + first // PER_BYTE + places[None, :]
    right = rows[None, :] + first + terms[:, None]
    runs = tl.arange(0, DEPTH // RUN) * RUN
    sums = tl.zeros((COLUMNS, rows.shape[0]), tl.float32)
    for start in range(first, end, DEPTH):
        if INPUTS % DEPTH == 0:
            octets, inputs = tl.load(left), tl.load(right)
        else:
            octets = tl.load(left, places[None, :] < (INPUTS - start) // PER_BYTE, 0)
            inputs = tl.load(right, terms[:, None] < INPUTS - start, 0.0)
        octets = tl.reshape(octets, (COLUMNS, DEPTH // RUN, RUN // PER_BYTE))
        groups = tl.minimum(start + runs[None, :], INPUTS - 1) // FORM.group
        zeros = load_zeros(sides[:, None], groups, FORM)[:, :, None]
        if FORM.bits == 8:
            values = eight_bit_values(octets, zeros, FORM)
        else:
            values = four_bit_values(octets, zeros[:, :, :, None], DTYPE, FORM)
            values = tl.reshape(values, (COLUMNS, DEPTH // RUN, RUN))
        weights = values.to(tl.float32) * load_scales(sides[:, None], groups, FORM)[:, :, None]
        sums = tl.dot(tl.reshape(weights.to(DTYPE), (COLUMNS, DEPTH)), inputs, sums, input_precision="ieee")
        left += DEPTH // PER_BYTE
        right += DEPTH
    return tl.trans(sums)
