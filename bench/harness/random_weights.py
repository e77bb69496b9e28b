"""Random experts in any format. The tests use them too."""

from pathlib import Path

import torch
from torch import Tensor

from moesaic.workers.kernels.formats import ExpertFormat, Quantization
from moesaic.workers.kernels.quantized import join, pack_levels

DEEPSEEK_V3_CONFIG = Path(__file__).parent / "deepseek_v3" / "config.json"  # as published


def random_expert(form: ExpertFormat, dtype: torch.dtype) -> list[Tensor]:
    """As `Kernels.pack_expert` takes it."""

    def matrix(outputs: int, inputs: int, quantization: Quantization | None) -> Tensor:
        if not quantization:
            return torch.randn(outputs, inputs).mul_(inputs**-0.5).to(dtype)
        levels, groups = 1 << quantization.bits, (outputs, inputs // quantization.group)
        if quantization.floats:
            fp8 = (torch.randn(outputs, inputs) * 100).clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
            codes, usual = (fp8, 100) if quantization.bits == 8 else (fp8 % 16, 3)
            scales = torch.rand(groups) / usual * inputs**-0.5
            scales = scales if quantization.bits == 8 else scales.log2().round().exp2()  # MXFP4 has only exponents
            return join(pack_levels(codes, quantization.bits), scales, None)
        scales = (torch.randn(groups) * 2 / levels * inputs**-0.5).bfloat16()
        words = pack_levels(torch.randint(levels, (outputs, inputs)), quantization.bits)
        return join(words, scales, torch.randint(levels, groups, dtype=torch.int32))

    gated = form.inner, form.width, form.gated
    biases = [torch.randn(form.biases) / 4] if form.biased else []
    firsts = [matrix(*gated) for _ in range(form.activation.matrices - 1)]
    return [*firsts, matrix(form.width, form.inner, form.down), *biases]
