"""Expert products in bfloat16 and FP8 under uniform routing, against the device's limits.

torch._grouped_mm, always in bfloat16, checks the results and is timed beside them.
"""

from typing import Any

import torch
from torch import Tensor, bfloat16, int32, uint8
from torch.nn.functional import silu

from bench.gpu.findings import record_figure
from bench.gpu.shapes import SHAPES, config_of
from bench.harness.device import (
    DEVICE,
    ON_GPU,
    Targets,
    bytes_per_s,
    device_kernels,
    flops_per_s,
    fp8_flops_per_s,
    lacks_fp8,
    seconds,
)
from moesaic.workers.kernels.formats import ExpertFormat, Quantization
from moesaic.workers.kernels.interface import ExpertTable
from moesaic.workers.kernels.quantized import Pieces, dequantize, join, pack_levels

LAYERS = 8  # together they outgrow any cache
DECODE_TOKENS, PREFILL_TOKENS = (1, 8, 32), (4096 if ON_GPU else 64,)
BANDWIDTH_TARGET, RATE_TARGET = 0.75, 0.55
FORMATS = {"bf16": None, "fp8": Quantization(8, 128 if ON_GPU else 32, floats=True)}
# Of a row's norm. Rounding to e4m3 is off by about 3%, and both the inputs and the hidden rows may be rounded.
TOLERANCES = {"bf16": 0.02, "fp8": 0.1}


def random_matrices(count: int, outputs: int, inputs: int, quantization: Quantization | None) -> tuple[Tensor, Tensor]:
    """A stack of matrices as `pack_expert` takes them, and their values in bfloat16."""
    values = torch.randn(count * outputs, inputs, dtype=bfloat16, device=DEVICE)
    if quantization:
        codes = (values * 64).clamp_(-448, 448).to(torch.float8_e4m3fn).view(uint8)
        scales = (0.5 + torch.rand(len(codes), inputs // quantization.group, device=DEVICE)) / 64 * inputs**-0.5
        stored = join(quantization, Pieces(pack_levels(codes, quantization.bits), scales))
        values = dequantize(stored, quantization, inputs).bfloat16()
    else:
        stored = values.mul_(inputs**-0.5)
    return stored.view(count, outputs, -1), values.view(count, outputs, inputs)


class Layer:
    """One layer's random experts, in our layout and in torch's."""

    def __init__(self, experts: int, form: ExpertFormat) -> None:
        self._kernels = kernels = device_kernels(bfloat16)
        stored_gated, self._gated = random_matrices(experts, 2 * form.inner, form.width, form.gated)
        stored_down, self._down = random_matrices(experts, form.width, form.inner, form.down)
        blobs = torch.empty(experts, kernels.expert_bytes(form), dtype=uint8, device=DEVICE)
        for gated, down, blob in zip(stored_gated, stored_down, blobs, strict=True):
            kernels.pack_expert(form, [*gated.chunk(2), down], blob)
        self._table = ExpertTable(blobs, torch.arange(experts, dtype=int32, device=DEVICE), form)

    def ours(self, rows: Tensor, ids: Tensor, out: Tensor) -> None:
        self._kernels.experts(rows, ids, self._table, out)

    def grouped_mm(self, sorted_rows: Tensor, ends: Tensor) -> Tensor:
        """It gets its rows already sorted by expert, which is a part of our time."""
        gate, up = torch._grouped_mm(sorted_rows, self._gated.mT, ends).chunk(2, dim=1)
        return torch._grouped_mm(silu(gate) * up, self._down.mT, ends)


def measure(config: Any, layers: list[Layer], tokens: int, tolerance: float) -> tuple[float, float, int]:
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
    expected = layers[-1].grouped_mm(sorted_rows, ends).float()
    error = float(((out[order] - expected).norm(dim=1) / expected.norm(dim=1)).max())
    if not error < tolerance:
        raise AssertionError(f"with {tokens} tokens, a row is off by {error:.1%}")
    # Before Hopper, torch's product waits for the host, which a graph cannot hold.
    as_graph = ON_GPU and torch.cuda.get_device_capability()[0] in (9, 10)
    torch_s = seconds(lambda: [layer.grouped_mm(sorted_rows, ends) for layer in layers], as_graph=as_graph)
    return ours_s / len(layers), torch_s / len(layers), int(counts.count_nonzero())


def measure_format(shape: str, name: str, bandwidth: float, rate: float, targets: Targets) -> None:
    config = config_of(shape)
    form = ExpertFormat(config.hidden_size, config.intermediate_size, FORMATS[name], FORMATS[name])
    layers = [Layer(config.num_local_experts, form) for _ in range(LAYERS)]
    expert_bytes = sum(form.part_bytes(bfloat16.itemsize))
    token_flops = 2 * config.num_experts_per_tok * 3 * form.width * form.inner
    for tokens in (*DECODE_TOKENS, *PREFILL_TOKENS):
        ours_s, torch_s, used = measure(config, layers, tokens, TOLERANCES[name])
        if tokens in DECODE_TOKENS:
            limit, limit_s, target = "bandwidth", used * expert_bytes / bandwidth, BANDWIDTH_TARGET
        else:
            limit, limit_s, target = "rate", tokens * token_flops / rate, RATE_TARGET
        print(
            f"{shape:<14}{name:<5}{tokens:5} tokens {ours_s * 1e6:8.1f} us, {limit_s / ours_s:4.0%} of the {limit};"
            f" torch._grouped_mm {torch_s * 1e6:8.1f} us"
        )
        case = f"{shape} in {name} with {tokens} tokens"
        record_figure(f"the time of {case}", ours_s * 1e6, "us")
        record_figure(f"torch's time beside {case}", torch_s * 1e6, "us")
        targets.expect(case, limit_s / ours_s, target)


def main() -> None:
    targets = Targets()
    bandwidth = bytes_per_s()
    record_figure("bandwidth", bandwidth / 1e9, "GB/s")
    rates = {"bf16": flops_per_s()}
    if lacks_fp8():
        print("FP8 is skipped: it needs compute capability 8.9")
    else:
        rates["fp8"] = fp8_flops_per_s()
    for name, rate in rates.items():
        print(f"limits in {name}: {bandwidth / 1e9:.0f} GB/s, {rate / 1e12:.0f} TFLOP/s")
        record_figure(f"{name} rate", rate / 1e12, "TFLOP/s")
        for shape in SHAPES:
            measure_format(shape, name, bandwidth, rate, targets)
    targets.finish()


if __name__ == "__main__":
    main()
