"""Latent attention at DeepSeek-V3's widths, in TFLOP/s. It has no target."""

from functools import partial

import torch
from torch import Tensor, bfloat16, int32

from bench.gpu.findings import record_figure
from bench.harness.device import DEVICE, ON_GPU, device_kernels, flops_per_s, seconds
from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.kernels.interface import Paging

HEADS, RANK, ROTARY = (128, 512, 64) if ON_GPU else (4, 32, 8)
CONTEXT_TOKENS = 4096 if ON_GPU else 64
STEPS = [(1, 1), (32, 1), (128, 1), (1, CONTEXT_TOKENS // 2)]  # sequences, and the new tokens of each
SCALE = (RANK + ROTARY) ** -0.5


def paging_of(sequences: int, new_tokens: int) -> Paging:
    """Each sequence's new tokens end its context, whose blocks are scattered over the cache."""
    tables = torch.randperm(sequences * CONTEXT_TOKENS // BLOCK_TOKENS).view(sequences, -1)
    positions = torch.arange(CONTEXT_TOKENS - new_tokens, CONTEXT_TOKENS)
    slots = tables[:, positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
    return Paging(
        positions=positions.repeat(sequences).to(DEVICE, int32),
        slots=slots.flatten().to(DEVICE, int32),
        starts=(torch.arange(sequences + 1) * new_tokens).to(DEVICE, int32),
        sequence_ids=torch.arange(sequences).to(DEVICE, int32),
        tables=tables.to(DEVICE, int32),
    )


def check_last_token(out: Tensor, absorbed: Tensor, rotated: Tensor, paging: Paging, cache: Tensor) -> None:
    entries = cache[paging.tables[-1].long()].flatten(0, 1).float()
    scores = torch.cat([absorbed[-1], rotated[-1]], dim=1).float() @ entries.T * SCALE
    expected = (scores.softmax(1) @ entries[:, :RANK]).flatten()
    error = float((out[-1] - expected).norm() / expected.norm())
    if not error < 0.02:
        raise AssertionError(f"the result is off by {error:.1%}")


def measure(sequences: int, new_tokens: int) -> tuple[float, float]:
    """A layer's seconds, and its floating-point operations. Keys that the causal mask hides do not count."""
    paging = paging_of(sequences, new_tokens)
    random = partial(torch.randn, dtype=bfloat16, device=DEVICE)
    cache = random(paging.tables.numel(), BLOCK_TOKENS, RANK + ROTARY)
    absorbed, rotated = (random(sequences * new_tokens, HEADS, width) for width in (RANK, ROTARY))
    attend = partial(device_kernels(bfloat16).attend_latent, absorbed, rotated, SCALE, paging, cache)
    check_last_token(attend(), absorbed, rotated, paging, cache)
    keys = int((paging.positions + 1).sum())
    return seconds(attend, as_graph=True), 2.0 * keys * HEADS * (2 * RANK + ROTARY)


def main() -> None:
    rate = flops_per_s()
    print(f"contexts of {CONTEXT_TOKENS} tokens; a plain matrix multiplication reaches {rate / 1e12:.0f} TFLOP/s")
    record_figure("bf16 rate", rate / 1e12, "TFLOP/s")
    for sequences, new_tokens in STEPS:
        layer_s, flops = measure(sequences, new_tokens)
        name = f"{sequences} x {new_tokens} tokens"
        print(f"{name:>18} {layer_s * 1e6:9.1f} us, {flops / layer_s / 1e12:6.1f} TFLOP/s")
        record_figure(f"the time of {name}", layer_s * 1e6, "us")
        record_figure(f"the rate of {name}", flops / layer_s / 1e12, "TFLOP/s")


if __name__ == "__main__":
    main()
