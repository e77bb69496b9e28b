"""Counting what one step of a compiled kernel's inner loop asks of a Hopper processor (an SM)."""

import re
from typing import NamedTuple

PROCESSORS, CYCLES_PER_S = 132, 1.83e9  # an H100 or H800, at the clock of its data sheet's 989 TFLOP/s
_ISSUES_PER_CYCLE = 4  # instructions, each for one warp
_TENSOR_FLOPS_PER_CYCLE = 4096  # on 16-bit operands, and twice that on FP8
_SHARED_BYTES_PER_CYCLE = 128
_WARPS_IN_GROUP = 4

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(\S+?)(?:\s+([^;]*))?;")


class Step(NamedTuple):
    """One step of one program: a warp's instructions, and the cycles that all its warps keep each unit busy."""

    instructions: int
    issue_cycles: float
    tensor_cycles: float
    shared_cycles: float

    @property
    def overlapped_cycles(self) -> float:
        """If the three units all work at once, which nothing can beat."""
        return max(self.issue_cycles, self.tensor_cycles, self.shared_cycles)

    @property
    def serial_cycles(self) -> float:
        """If no other instruction is issued while the tensor cores work or wait for shared memory."""
        return self.issue_cycles + max(self.tensor_cycles, self.shared_cycles)


def inner_loop(sass: str) -> list[tuple[str, str]]:
    """The operations and operands of the shortest loop that uses tensor cores."""
    lines = [(int(at, 16), operation, operands) for at, operation, operands in _LINE.findall(sass)]
    loops = [
        [(operation, operands) for at, operation, operands in lines if int(target.split()[-1], 16) <= at <= end]
        for end, branch, target in lines
        if branch.startswith("BRA")
    ]
    return min((loop for loop in loops if any("MMA." in operation for operation, _ in loop)), key=len)


def count_step(sass: str, warps: int) -> Step:
    loop = inner_loop(sass)
    return Step(
        instructions=len(loop),
        issue_cycles=warps * len(loop) / _ISSUES_PER_CYCLE,
        tensor_cycles=warps * sum(_tensor_flops(operation) for operation, _ in loop) / _TENSOR_FLOPS_PER_CYCLE,
        shared_cycles=warps * sum(_shared_bytes(*line) for line in loop) / _SHARED_BYTES_PER_CYCLE,
    )


def _tensor_flops(operation: str) -> float:
    """One warp's part. An FP8 product counts half, since it is twice as fast."""
    if shape := re.match(r"[HQ]GMMA\.64x(\d+)x", operation):
        return 2 * 64 * int(shape[1]) * 16 / _WARPS_IN_GROUP
    return 2 * 16 * 8 * 16 if operation.startswith("HMMA.16816") else 0


def _shared_bytes(operation: str, operands: str) -> float:
    """One warp's part. An access takes at least one cycle, and bank conflicts are not counted."""
    if shape := re.match(r"[HQ]GMMA\.64x(\d+)x", operation):
        left_rows = 64 if operands.split(",")[1].strip().startswith("gdesc") else 0  # or else they are in registers
        return (left_rows + int(shape[1])) * 32 / _WARPS_IN_GROUP
    if operation.startswith(("LDSM", "STSM")):
        return 128 * (int(operation[-1]) if operation[-2] == "." else 1)
    if operation.startswith(("LDS", "STS", "LDGSTS")):
        return 512 if ".128" in operation else 256 if ".64" in operation else 128
    return 0
