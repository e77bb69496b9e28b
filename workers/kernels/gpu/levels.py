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
    if FORM.zeros:
        zeros = _load_fields(sides + FORM.scale_words, groups, FORM.bits)
    else:
        zeros = tl.full((sides + groups).shape, 1 << FORM.bits - 1, tl.int32)
    return zeros


@triton.jit
def _load_fields(words: tl.tensor, indices: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Whole words are loaded, since narrower loads cannot run ahead of the loop."""
    fields = tl.load(words + indices // (32 // BITS))
    if BITS < 32:
        fields = (fields >> indices % (32 // BITS) * BITS) & (1 << BITS) - 1
    return fields


@triton.jit
def _e4m3_values(codes: tl.tensor) -> tl.tensor:
    """A code is put in a float16's bits, where it is too small by 2**8. This needs no FP8 hardware."""
    return ((codes & 128) << 8 | (codes & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def eight_bit_values(octets: tl.tensor, zeros: tl.tensor, FLOATS: tl.constexpr) -> tl.tensor:
    """Each byte's level, less its zero."""
    levels = octets.to(tl.int32)
    if FLOATS:
        values = _e4m3_values(levels)
    else:  # in the bits of 2**23, whose last place is worth 1, since converting an integer is slow
        values = (levels | 0x4B000000).to(tl.float32, bitcast=True) - (zeros | 0x4B000000).to(tl.float32, bitcast=True)
    return values


@triton.jit
def four_bit_values(octets: tl.tensor, zeros: tl.tensor, DTYPE: tl.constexpr, FLOATS: tl.constexpr) -> tl.tensor:
    """Each byte's two levels less their zero, along a new last axis. They are made as the halves of a register."""
    IS_BFLOAT: tl.constexpr = tl.bfloat16 == DTYPE
    HALF: tl.constexpr = tl.bfloat16 if IS_BFLOAT else tl.float16
    pairs = (octets.to(tl.uint32) * 0x1001) & 0x000F000F
    if FLOATS:  # an e2m1 number's bits, in the place of the lowest exponents
        pairs = (pairs * 0x1040) & 0x81C081C0 if IS_BFLOAT else (pairs << 9 & 0x0E000E00) | (pairs << 12 & 0x80008000)
        values = _halves(pairs, HALF) * tl.full((), 2.0**126 if IS_BFLOAT else 2.0**14, HALF)
    else:  # these bits are 128 or 1024, whose last place is worth 1
        BASE: tl.constexpr = 0x4300 if IS_BFLOAT else 0x6400
        values = _halves(pairs | BASE * 0x10001, HALF) - (zeros | BASE).to(tl.int16).to(HALF, bitcast=True)
    return values


@triton.jit
def _halves(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(HALF, bitcast=True)
