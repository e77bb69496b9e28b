"""The device under test: its kernels, how to time work on it, and its limits."""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from bench.gpu.findings import MISSED_STATUS, record_figure
from moesaic.workers.kernel_choice import load_gpu_kernels, load_kernels
from moesaic.workers.kernels.interface import Kernels

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
_REPLAYS = 8  # of a graph in one timing, or the wait for the GPU would be a tenth of a short one's time


def device_kernels(dtype: torch.dtype, activations: str = "auto") -> Kernels:
    return load_gpu_kernels(dtype, activations) if ON_GPU else load_kernels("auto", dtype, 1, activations)


def lacks_fp8() -> bool:
    """Whether the device is a GPU without FP8 tensor cores."""
    return ON_GPU and torch.cuda.get_device_capability() < (8, 9)


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def seconds(work: Callable[[], object], repeats: int = 7, as_graph: bool = False) -> float:
    """The median. A graph leaves out the host's time to launch kernels, as a decode step does."""
    work()
    if as_graph and ON_GPU:
        graph: Any = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return seconds(lambda: [graph.replay() for _ in range(_REPLAYS)], repeats) / _REPLAYS
    times = []
    for _ in range(repeats):
        synchronize()
        start_s = time.perf_counter()
        work()
        synchronize()
        times.append(time.perf_counter() - start_s)
    return statistics.median(times)


def bytes_per_s() -> float:
    """The better of a pure read and a copy."""
    source, target = torch.rand(2, 1 << (29 if ON_GPU else 16), device=DEVICE)
    read_s = seconds(lambda: [source.sum() for _ in range(8)])
    copy_s = seconds(lambda: [target.copy_(source) for _ in range(4)])
    return 8.0 * int(source.nbytes) / min(read_s, copy_s)


def flops_per_s() -> float:
    side = 8192 if ON_GPU else 64
    left, right = torch.randn(2, side, side, dtype=torch.bfloat16, device=DEVICE)
    return 8 * 2.0 * side**3 / seconds(lambda: [left @ right for _ in range(8)])


def fp8_flops_per_s() -> float:
    side = 8192 if ON_GPU else 64
    left, right = torch.randn(2, side, side, device=DEVICE).to(torch.float8_e4m3fn)
    one = torch.ones((), device=DEVICE)
    total_s = seconds(lambda: [torch._scaled_mm(left, right.T, one, one, out_dtype=torch.bfloat16) for _ in range(8)])
    return 8 * 2.0 * side**3 / total_s


@dataclass
class Targets:
    """Speed targets, which count only on a GPU. A part measures everything before it ends on a miss."""

    misses: list[str] = field(default_factory=list)

    def expect(self, what: str, share: float, least: float) -> None:
        record_figure(what, share, "share", least if ON_GPU else None)
        if share < least and ON_GPU:
            self.misses.append(f"{what} is at {share:.0%}, and the target is {least:.0%}")

    def finish(self) -> None:
        if self.misses:
            print("Missed: " + "; ".join(self.misses), file=sys.stderr)
            sys.exit(MISSED_STATUS)
