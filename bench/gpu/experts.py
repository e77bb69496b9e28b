"""Expert products under uniform routing, beside torch._grouped_mm and against the device's limits."""

from typing import Any

import torch
from torch import Tensor, bfloat16, int32
from torch.nn.functional import silu

from bench.gpu.shapes import SHAPES, config_of
from bench.harness.device import DEVICE, ON_GPU, Targets, bytes_per_s, device_kernels, flops_per_s, seconds
from moesaic.workers.kernels.formats import ExpertFormat
from moesaic.workers.kernels.interface import ExpertTable

LAYERS = 8  # together they outgrow any cache
DECODE_TOKENS, PREFILL_TOKENS = (1, 8, 32), (4096 if ON_GPU else 64,)
BANDWIDTH_TARGET, RATE_TARGET = 0.75, 0.55


class Layer:
    """One layer's random experts, in our layout and in torch's."""

    def __init__(self, config: Any) -> None:
        experts, width, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        self._kernels = kernels = device_kernels(bfloat16)
        self._gated = torch.randn(experts, 2 * inner, width, dtype=bfloat16, device=DEVICE) * width**-0.5
        self._down = torch.randn(experts, width, inner, dtype=bfloat16, device=DEVICE) * inner**-0.5
        form = ExpertFormat(width, inner)
        blobs = torch.empty(experts, kernels.expert_bytes(form), dtype=torch.uint8, device=DEVICE)
        for gated, down, blob in zip(self._gated, self._down, blobs, strict=True):
            kernels.pack_expert(form, [gated[:inner], gated[inner:], down], blob)
        self._table = ExpertTable(blobs, torch.arange(experts, dtype=int32, device=DEVICE), form)

    def ours(self, rows: Tensor, ids: Tensor, out: Tensor) -> None:
        self._kernels.experts(rows, ids, self._table, out)

    def grouped_mm(self, sorted_rows: Tensor, ends: Tensor) -> Tensor:
        """It gets its rows already sorted by expert, which is a part of our time."""
        gate, up = torch._grouped_mm(sorted_rows, self._gated.mT, ends).chunk(2, dim=1)
        return torch._grouped_mm(silu(gate) * up, self._down.mT, ends)


def measure(config: Any, layers: list[Layer], tokens: int) -> tuple[float, float, int]:
    """Our seconds for a layer, torch's, and how many experts the tokens use."""
    rows = torch.randn(tokens, config.hidden_size, dtype=bfloat16, device=DEVICE)
    ids = torch.rand(tokens, config.num_local_experts, device=DEVICE).topk(config.num_experts_per_tok).indices.int()
    order, counts = ids.flatten().argsort(), ids.flatten().bincount(minlength=config.num_local_experts)
    sorted_rows, ends = rows[order // ids.shape[1]], counts.cumsum(0).int()
    out = torch.empty_like(sorted_rows)

    def run_ours() -> None:
        for layer in layers:
            layer.ours(rows, ids, out)

    ours_s = seconds(run_ours, as_graph=True)
    torch.testing.assert_close(out[order], layers[-1].grouped_mm(sorted_rows, ends), rtol=0.05, atol=0.05)
    # Before Hopper, torch's product waits for the host, which a graph cannot hold.
    as_graph = ON_GPU and torch.cuda.get_device_capability()[0] in (9, 10)
    torch_s = seconds(lambda: [layer.grouped_mm(sorted_rows, ends) for layer in layers], as_graph=as_graph)
    return ours_s / len(layers), torch_s / len(layers), int(counts.count_nonzero())


def main() -> None:
    bandwidth, rate, targets = bytes_per_s(), flops_per_s(), Targets()
    print(f"limits: {bandwidth / 1e9:.0f} GB/s, {rate / 1e12:.0f} TFLOP/s in bfloat16")
    for shape in SHAPES:
        config = config_of(shape)
        layers, elements = [Layer(config) for _ in range(LAYERS)], 3 * config.hidden_size * config.intermediate_size
        for tokens in (*DECODE_TOKENS, *PREFILL_TOKENS):
            ours_s, torch_s, used = measure(config, layers, tokens)
            if tokens in DECODE_TOKENS:
                limit, limit_s, target = "bandwidth", used * elements * bfloat16.itemsize / bandwidth, BANDWIDTH_TARGET
            else:
                limit, limit_s, target = "rate", 2 * tokens * config.num_experts_per_tok * elements / rate, RATE_TARGET
            print(
                f"{shape:<14}{tokens:5} tokens {ours_s * 1e6:8.1f} us, {limit_s / ours_s:4.0%} of the {limit};"
                f" torch._grouped_mm {torch_s * 1e6:8.1f} us"
            )
            targets.expect(f"{shape} with {tokens} tokens", limit_s / ours_s, target)
    targets.finish()


if __name__ == "__main__":
    main()
