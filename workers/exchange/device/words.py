"""The word that stands for a call on an `ipc` link, and what the kernels at both ends have in common."""

import triton
import triton.language as tl

from moesaic.workers.exchange.device import outbox

_ROWS_AT = tl.constexpr(outbox.PAIRS_BITS)
_LAYER_AT = tl.constexpr(_ROWS_AT.value + outbox.ROWS_BITS)
_NUMBER_AT = tl.constexpr(_LAYER_AT.value + outbox.LAYER_BITS)
_PAIRS_MASK, _ROWS_MASK, _LAYER_MASK, _NUMBER_MASK = (
    tl.constexpr((1 << bits) - 1)
    for bits in (outbox.PAIRS_BITS, outbox.ROWS_BITS, outbox.LAYER_BITS, outbox.NUMBER_BITS)
)


@triton.jit
def next_word(last: tl.tensor, layer: tl.tensor, rows: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    number = ((last >> _NUMBER_AT) + 1) & _NUMBER_MASK
    return number << _NUMBER_AT | layer.to(tl.int64) << _LAYER_AT | rows.to(tl.int64) << _ROWS_AT | pairs.to(tl.int64)


@triton.jit
def layer_of(word: tl.tensor) -> tl.tensor:
    return (word >> _LAYER_AT & _LAYER_MASK).to(tl.int32)


@triton.jit
def rows_of(word: tl.tensor) -> tl.tensor:
    return (word >> _ROWS_AT & _ROWS_MASK).to(tl.int32)


@triton.jit
def pairs_of(word: tl.tensor) -> tl.tensor:
    return (word & _PAIRS_MASK).to(tl.int32)


@triton.jit
def letter_at(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int64))


@triton.jit
def acquire(letter: tl.tensor) -> tl.tensor:
    """A peer's word. Whatever the peer wrote before it can be read afterwards. Triton compiles this to a load."""
    return tl.atomic_add(letter, 0, sem="acquire", scope="sys")


@triton.jit
def release(letter: tl.tensor, word: tl.tensor) -> None:
    tl.atomic_xchg(letter, word, sem="release", scope="sys")


@triton.jit
def first_own_row(start: tl.tensor) -> tl.tensor:
    """Programs take the rows of several calls in turn. This is the program's first in the call from `start`."""
    programs = tl.num_programs(0)
    return (tl.program_id(0) + programs - start % programs) % programs


@triton.jit
def now_ns() -> tl.tensor:
    """Each warp reads its own time, so a kernel that decides anything by it must have a single one."""
    return tl.extra.cuda.globaltimer()
