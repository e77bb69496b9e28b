"""The families with sparse attention in the quantized forms that DeepSeek and NVIDIA publish."""

import pytest
import torch

from bench.harness.nvfp4 import to_nvfp4
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.models.model import open_model
from tests.support.accuracy import PROMPT, largest_difference
from tests.workers.models.checkpoint.published_formats import FORMATS, deepseek_fp4, deepseek_fp8, write_format
from tests.workers.models.deepseek.checkpoints import read_tensors, write_sparse, write_tensors

_V32_FP8, _V4, _V4_NVFP4 = (FORMATS[name] for name in ("fp8 ue8m0", "deepseek v4", "deepseek v4 nvfp4"))
_V32_WRITERS = {"weights_proj": None} | dict.fromkeys(["_proj", "indexer.w"], _V32_FP8.writers["_proj"])
_V4_DENSE = dict.fromkeys(["attn.w", "indexer.wq_b", "shared_experts"], deepseek_fp8)
_NVFP4_LAYERS = {f"layers.{layer}.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16} for layer in range(4)}
_REQUANTIZED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": _NVFP4_LAYERS}
CASES = {
    "deepseek_v32 fp8": _V32_FP8._replace(writers=_V32_WRITERS),
    "deepseek_v4 fp4": _V4._replace(writers=_V4_DENSE | {".experts.": deepseek_fp4}),
    "deepseek_v4 nvfp4": _V4_NVFP4._replace(
        writers=_V4_DENSE | {".experts.": to_nvfp4},
        config=_V4.config | _REQUANTIZED,
        modelopt=_REQUANTIZED | {"exclude_modules": ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"]},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_stays_packed_and_matches_transformers_on_the_weights_that_it_stands_for(tmp_path, case):
    plain = write_sparse(tmp_path / "plain", case.split()[0], qk_rope_head_dim=32)
    write_tensors(plain, {name: own for name, own in read_tensors(plain).items() if "eh_proj" not in name})
    folder, dequantized, _ = write_format(plain, tmp_path, CASES[case])
    model = open_model(folder)
    [(_, quantization)] = model.weights.layers[1].mixer.output.parts
    assert quantization.is_fp8
    assert model.weights.moe_layers[0].expert_format.gated.bits == (8 if "fp8" in case else 4)
    kernels = load_kernels("auto", torch.float32, 1)
    assert largest_difference(folder, kernels, PROMPT, 4, reference=dequantized) < 1e-4
