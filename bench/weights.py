"""Random experts in any format. The tests use them too."""

import torch
from torch import Tensor

from moesaic.workers.kernels.formats import ExpertFormat, Quantization
from moesaic.workers.kernels.quantized import join, pack_levels


def random_expert(form: ExpertFormat, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """As `Kernels.pack_expert` takes it."""

    def matrix(outputs: int, inputs: int, quantization: Quantization | None) -> Tensor:
        if not quantization:
            return torch.randn(outputs, inputs).mul_(inputs**-0.5).to(dtype)
        levels, groups = 1 << quantization.bits, (outputs, inputs // quantization.group)
        scales = (torch.randn(groups) * 2 / levels * inputs**-0.5).bfloat16()
        words = pack_levels(torch.randint(levels, (outputs, inputs)), quantization.bits)
        return join(words, scales, torch.randint(levels, groups, dtype=torch.int32))

    gated = form.inner, form.width, form.gated
    return matrix(*gated), matrix(*gated), matrix(form.width, form.inner, form.down)
