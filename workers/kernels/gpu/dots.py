"""The inner loops of matrix multiplications, one for each form of weights.

Each returns rows[row_ids] @ matrix[columns].T over the inputs from `first` to `end`, taking DEPTH of them in a step.
`formats.Quantization` gives the layout of a quantized matrix.

A tensor core can read its left operand from registers, but its right one only from shared memory. So the loops that
unpack their weights compute the transposed product, and the unpacked weights never leave the registers.
"""

import triton
import triton.language as tl


@triton.jit
def dot_tile(
    rows: tl.tensor,
    row_ids: tl.tensor,
    matrix: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    FLOATS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """The loop that suits the operands. Rows of int32 are FP8 rows. Every row id and column must exist."""
    row_ids, columns = row_ids.to(tl.int64), columns.to(tl.int64)
    if BITS == 0:
        sums = _plain(rows + row_ids * INPUTS, matrix + columns * INPUTS, first, end, INPUTS, DEPTH)
    else:
        LEVEL_WORDS: tl.constexpr = INPUTS * BITS // 32
        words = matrix + columns * ((LEVEL_WORDS + INPUTS // GROUP + 3) // 4 * 4)
        if rows.dtype.element_ty == tl.int32:
            row_words = rows + row_ids * ((LEVEL_WORDS + INPUTS // DEPTH + 3) // 4 * 4)
            sums = _fp8(row_words, words, first, end, LEVEL_WORDS, DEPTH, GROUP, STAGES)
        elif BITS == 8:
            sums = _eight_bits(rows + row_ids * INPUTS, words, first, end, LEVEL_WORDS, DEPTH, GROUP, FLOATS)
        else:
            sums = _four_bits(rows + row_ids * INPUTS, words, first, end, LEVEL_WORDS, DEPTH, GROUP, FLOATS)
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
    first: tl.tensor,
    end: tl.tensor,
    LEVEL_WORDS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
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
        row_scales = tl.load(rows + LEVEL_WORDS + start // DEPTH).to(tl.float32, bitcast=True)
        # Each twice: Triton 3.6 repeats a load with fewer elements than threads in every thread that uses one.
        twice = (words + LEVEL_WORDS + start // GROUP)[:, None] + tl.zeros((1, 2), tl.int32)
        scales = tl.split(tl.load(twice))[0].to(tl.float32, bitcast=True)
        sums = tl.fma(tl.dot(tl.load(left), tl.load(right)), row_scales[:, None] * scales[None, :], sums)
        left += DEPTH
        right += DEPTH
    return sums


@triton.jit
def _eight_bits(
    rows: tl.tensor,
    words: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    LEVEL_WORDS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    FLOATS: tl.constexpr,
) -> tl.tensor:
    """DEPTH divides GROUP, so each step multiplies exact levels, and its result takes one scale."""
    terms = first + tl.arange(0, DEPTH)
    left, right = words.to(tl.pointer_type(tl.uint8))[:, None] + terms[None, :], rows[None, :] + terms[:, None]
    sums = tl.zeros((words.shape[0], rows.shape[0]), tl.float32)
    for start in range(first, end, DEPTH):
        levels = tl.load(left).to(tl.int32)
        groups = tl.load(words + LEVEL_WORDS + start // GROUP)
        if FLOATS:  # in a float16's bits, where it is too small by 2**8; this needs no FP8 hardware
            weights = ((levels & 128) << 8 | (levels & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True) * 256.0
        else:  # in the bits of 2**23, whose last place is worth 1, since converting an integer is slow
            zeros = (groups & 255 | 0x4B000000).to(tl.float32, bitcast=True)
            weights = (levels | 0x4B000000).to(tl.float32, bitcast=True) - zeros[:, None]
            groups &= -256
        block = tl.dot(weights.to(rows.dtype.element_ty), tl.load(right), input_precision="ieee")
        sums = tl.fma(block, tl.broadcast_to(groups.to(tl.float32, bitcast=True)[:, None], block.shape), sums)
        left += DEPTH
        right += DEPTH
    return tl.trans(sums)


@triton.jit
def _four_bits(
    rows: tl.tensor,
    words: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    LEVEL_WORDS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    FLOATS: tl.constexpr,
) -> tl.tensor:
    """Groups are often shorter than a step, so each weight is scaled, and rounded to the dtype, as it is unpacked."""
    COLUMNS: tl.constexpr = words.shape[0]
    RUN: tl.constexpr = min(GROUP & -GROUP, DEPTH)  # inputs that surely share a scale
    left = words.to(tl.pointer_type(tl.uint8))[:, None] + first // 2 + tl.arange(0, DEPTH // 2)[None, :]
    right = rows[None, :] + first + tl.arange(0, DEPTH)[:, None]
    runs = tl.arange(0, DEPTH // RUN) * RUN
    sums = tl.zeros((COLUMNS, rows.shape[0]), tl.float32)
    for start in range(first, end, DEPTH):
        octets = tl.reshape(tl.load(left), (COLUMNS, DEPTH // RUN, RUN // 2))
        groups = tl.load(words[:, None] + LEVEL_WORDS + (start + runs[None, :]) // GROUP)
        weights = _unpack(octets, groups[:, :, None, None], rows.dtype.element_ty, FLOATS)
        sums = tl.dot(tl.reshape(weights, (COLUMNS, DEPTH)), tl.load(right), sums, input_precision="ieee")
        left += DEPTH // 2
        right += DEPTH
    return tl.trans(sums)


@triton.jit
def _unpack(octets: tl.tensor, groups: tl.tensor, DTYPE: tl.constexpr, FLOATS: tl.constexpr) -> tl.tensor:
    """Each byte's two weights, along a new last axis. They are put together as the halves of a register."""
    IS_BFLOAT: tl.constexpr = tl.bfloat16 == DTYPE
    HALF: tl.constexpr = tl.bfloat16 if IS_BFLOAT else tl.float16
    pairs = (octets.to(tl.uint32) * 0x1001) & 0x000F000F
    if FLOATS:  # an e2m1 number's bits, in the place of the lowest exponents
        pairs = (pairs * 0x1040) & 0x81C081C0 if IS_BFLOAT else (pairs << 9 & 0x0E000E00) | (pairs << 12 & 0x80008000)
        values = _halves(pairs, HALF) * tl.full((), 2.0**126 if IS_BFLOAT else 2.0**14, HALF)
    else:  # these bits are 128 or 1024, whose last place is worth 1
        BASE: tl.constexpr = 0x4300 if IS_BFLOAT else 0x6400
        zeros = (groups & 255 | BASE).to(tl.int16).to(HALF, bitcast=True)
        values = _halves(pairs | BASE * 0x10001, HALF) - zeros
        groups &= -256
    return values.to(DTYPE) * groups.to(tl.float32, bitcast=True).to(DTYPE)


@triton.jit
def _halves(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(HALF, bitcast=True)
