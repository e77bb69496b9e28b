"""What every launch of a kernel has in common."""

from torch import Tensor

# Left to itself the compiler fuses a multiply and an add in one kernel and not in another that must agree with it.
# Every launch takes this: the default follows Triton's version and the environment.
UNFUSED = {"enable_fp_fusion": False}
# Without this, the assembler may spill a few registers so that more programs fit on a processor.
ALL_REGISTERS = {"maxnreg": 255}


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def padded(count: int, least: int = 2) -> int:
    """Triton's tensors have sides that are powers of two."""
    return max(1 << (count - 1).bit_length(), least)


def copying_warps(rows: Tensor) -> int:
    """For a program that copies one of these rows, with about 64 bytes for each thread."""
    return min(max(padded(rows.shape[1]) * rows.element_size() // 2048, 1), 8)
