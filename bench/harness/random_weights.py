"""Random experts in any format. The tests use them too."""

from pathlib import Path

import torch
from torch import Tensor

from moesaic.workers.kernels.formats import ExpertFormat, Quantization
from moesaic.workers.kernels.quantized import SCALE_DTYPES, Pieces, join, pack_levels

DEEPSEEK_V3_CONFIG = Path(__file__).parent / "deepseek_v3" / "config.json"  # as published


def random_matrix(outputs: int, inputs: int, quantization: Quantization | None, dtype: torch.dtype) -> Tensor:
    """As `Kernels.pack` takes it. Its products are about as large as its inputs."""
    if not quantization:
        return torch.randn(outputs, inputs).mul_(inputs**-0.5).to(dtype)
    bits, sharing_rows = quantization.bits, quantization.sharing_rows
    groups = outputs // sharing_rows, inputs // quantization.group
    zeros = factors = None
    if not quantization.floats:
        levels = torch.randint(1 << bits, (outputs, inputs))
        scales = (torch.randn(groups) * 2 / (1 << bits) * inputs**-0.5).bfloat16()
        zeros = torch.randint(1 << bits, groups) if quantization.zeros else None
    elif bits == 8:
        levels = (torch.randn(outputs, inputs) * 100).clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        scales = (torch.rand(groups) / 100 * inputs**-0.5).repeat_interleave(sharing_rows, dim=0)
    else:
        levels = torch.randint(16, (outputs, inputs))
        scales = torch.rand(groups) / 3 * inputs**-0.5
        if quantization.has_factor:
            factors = (1 + torch.rand(outputs, 1)) * scales.max() / 448
            scales /= factors
        else:
            scales = scales.log2().round().clamp(min=-14) + 127
    return join(
        quantization, Pieces(pack_levels(levels, bits), scales.to(SCALE_DTYPES[quantization.scales]), zeros, factors)
    )


def random_expert(form: ExpertFormat, dtype: torch.dtype) -> list[Tensor]:
    """As `Kernels.pack_expert` takes it."""
    firsts = [random_matrix(form.inner, form.width, form.gated, dtype) for _ in range(form.activation.matrices - 1)]
    biases = [torch.randn(form.biases) / 4] if form.biased else []
    order = [torch.randperm(form.width, dtype=torch.int32)] if form.ordered else []
    return [*firsts, random_matrix(form.width, form.inner, form.down, dtype), *order, *biases]
