"""From the fields of a quantized matrix to numbers: levels, scales and zeros. FORM is a `tiles.Layout`."""

import triton
import triton.language as tl


@triton.jit
def load_scales(sides: tl.tensor, groups: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """As float32."""
    fields = _load_fields(sides, groups, FORM.scale_bits)
    if FORM.scales == "e4m3":
        scales = _e4m3_values(fields).to(tl.float32)
    elif FORM.scales == "float16":
        scales = fields.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        scales = (fields << (23 if FORM.scales == "e8m0" else 32 - FORM.scale_bits)).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def load_zeros(sides: tl.tensor, groups: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """A matrix without zeros gets a filler of the right shape, which is never used."""
    if FORM.zeros:
        zeros = _load_fields(sides + FORM.scale_words, groups, FORM.bits)
    else:
        zeros = tl.zeros((sides + groups).shape, tl.int32)
    return zeros


@triton.jit
def _load_fields(words: tl.tensor, indices: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The indices only choose what is loaded. If a weight were computed from them, by a shift, say, the compiler would
    no longer unpack it in the tensor cores' own layout, and would pass it through shared memory.
    """
    if BITS == 4:
        octets = words.to(tl.pointer_type(tl.uint8)) + indices // 2
        is_low = indices % 2 == 0
        fields = tl.load(octets, is_low, 0).to(tl.int32) & 15 | tl.load(octets, ~is_low, 0).to(tl.int32) >> 4
    else:
        FIELD: tl.constexpr = tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else tl.int32
        fields = tl.load(words.to(tl.pointer_type(FIELD)) + indices).to(tl.int32)
    return fields


@triton.jit
def _e4m3_values(codes: tl.tensor) -> tl.tensor:
    """A code is put in a float16's bits, where it is too small by 2**8. This needs no FP8 hardware."""
    return ((codes & 128) << 8 | (codes & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def eight_bit_values(octets: tl.tensor, zeros: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Each byte's level, less its zero."""
    levels = octets.to(tl.int32)
    if FORM.floats:
        values = _e4m3_values(levels)
    else:  # in the bits of 2**23, whose last place is worth 1, since converting an integer is slow
        base = (zeros | 0x4B000000).to(tl.float32, bitcast=True) if FORM.zeros else 2.0**23 + 128
        values = (levels | 0x4B000000).to(tl.float32, bitcast=True) - base
    return values


@triton.jit
def four_bit_values(octets: tl.tensor, zeros: tl.tensor, DTYPE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Each byte's two levels less their zero, along a new last axis. They are made as the halves of a register."""
    IS_BFLOAT: tl.constexpr = tl.bfloat16 == DTYPE
    HALF: tl.constexpr = tl.bfloat16 if IS_BFLOAT else tl.float16
    pairs = (octets.to(tl.uint32) * 0x1001) & 0x000F000F
    if FORM.floats:  # an e2m1 number's bits, in the place of the lowest exponents
        pairs = (pairs * 0x1040) & 0x81C081C0 if IS_BFLOAT else (pairs << 9 & 0x0E000E00) | (pairs << 12 & 0x80008000)
        values = _halves(pairs, HALF) * tl.full((), 2.0**126 if IS_BFLOAT else 2.0**14, HALF)
    else:  # these bits are 128 or 1024, whose last place is worth 1
        BASE: tl.constexpr = 0x4300 if IS_BFLOAT else 0x6400
        middle = tl.full((), 128.0 + 8 if IS_BFLOAT else 1024.0 + 8, HALF)
        base = (zeros | BASE).to(tl.int16).to(HALF, bitcast=True) if FORM.zeros else middle
        values = _halves(pairs | BASE * 0x10001, HALF) - base
    return values


@triton.jit
def _halves(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(HALF, bitcast=True)
