"""Checkpoints in each maker's published form.

A writer takes a matrix. It returns its module's tensors, and the weights that they stand for by the maker's library or
by the format's definition.
"""

import json
from functools import partial
from typing import NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from bench.harness.nvfp4 import to_e2m1, to_nvfp4
from tests.support.compressed import load_tensors, save_copy

E4M3 = torch.float8_e4m3fn
BLOCK = [32, 32]
# An expert's inner width ends in half a group of 64.
SHAPES = {"hidden_size": 128, "head_dim": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
SHAPES |= {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 64, "num_experts": 6}


def modelopt_fp8(weight, by_row=False):
    scale = weight.abs().amax(1) / 448 if by_row else weight.abs().max() / 448
    levels = (weight / scale.view(-1, 1)).to(E4M3)
    tensors = {"weight": levels, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
    return tensors, levels.float() * scale.view(-1, 1)


def powers_of_two(weight, block, most):
    """Each block's scale as E8M0, and the weights divided by it."""
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], block)[0]
    scales = (largest / most).log2().ceil().exp2()
    return scales.to(torch.float8_e8m0fnu), weight / torch.kron(scales, torch.ones(block))


def deepseek_fp8(weight, name="scale", dtype=torch.float8_e8m0fnu):
    scales, scaled = powers_of_two(weight, BLOCK, 448)
    tensors = {"weight": scaled.to(E4M3), name: scales.to(dtype)}
    return tensors, Fp8Dequantize(None)._dequantize_one(*tensors.values(), torch.float32)


def deepseek_fp4(weight):
    scales, scaled = powers_of_two(weight, (1, 32), 6)
    tensors = {"weight": to_e2m1(scaled)[0].view(torch.int8), "scale": scales}
    return tensors, Fp8Dequantize(None)._dequantize_one(*tensors.values(), torch.float32)


def compressed(weight, form, weights):
    """By the library. Its NVFP4 compressor decompresses only to bfloat16, so the function below that is called."""
    arguments = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    block = arguments.block_structure or {"tensor": weight.shape}.get(arguments.strategy, (1, arguments.group_size))
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], tuple(block))[0]
    largest = largest.flatten() if arguments.strategy == "tensor" else largest
    factor = generate_gparam(weight.min(), weight.max()) if arguments.strategy == "tensor_group" else None
    scale, _ = calculate_qparams(-largest, largest, arguments, global_scale=factor)
    given = {"weight": weight, "weight_scale": scale} | ({} if factor is None else {"weight_global_scale": factor})
    compressor = BaseCompressor.get_value_from_registry(form)
    tensors = compressor.compress(given, scheme)
    if factor is None:
        return tensors, compressor.decompress(tensors, scheme)["weight"].float()
    ones = tensors | {"weight_scale": torch.ones_like(scale), "weight_global_scale": torch.ones(1)}
    levels = compressor.decompress(ones, scheme)["weight"].float()
    values = dequantize(levels, tensors["weight_scale"].float(), args=arguments, global_scale=factor)
    return tensors | {"input_global_scale": torch.ones(1)}, values


def _integers(weight, bits, group, shuffled):
    """Levels [inputs, outputs]; scales and zeros [groups, outputs]; each input's group; and the weights.

    `shuffled` is 0, or the seed of the inputs' order.
    """
    outputs, inputs = weight.shape
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(shuffled))
    ids = (order if shuffled else torch.arange(inputs)) // (group if group > 0 else inputs)
    zeros = torch.randint(1 << bits, (int(ids.max()) + 1, outputs))
    scales = ((1 + torch.rand(zeros.shape)) * weight.std() * 2 / (1 << bits)).half()
    levels = (weight.T / scales[ids] + zeros[ids]).round().clamp(0, (1 << bits) - 1).long()
    return levels, scales, zeros, ids, ((levels - zeros[ids]) * scales[ids].float()).T


def _words(fields, bits, order=None):
    """Each row's fields, packed lowest first."""
    runs = fields.reshape(len(fields), -1, 32 // bits)
    return ((runs[..., order] if order else runs) << torch.arange(0, 32, bits)).sum(2).int()


def gptq(weight, bits=4, group=64, shuffled=0, version=1):
    levels, scales, zeros, ids, values = _integers(weight, bits, group, shuffled)
    stored_zeros = _words(zeros - 1 if version == 1 else zeros, bits)
    return {"qweight": _words(levels.T, bits).T, "qzeros": stored_zeros, "scales": scales, "g_idx": ids.int()}, values


def awq(weight):
    levels, scales, zeros, _, values = _integers(weight, 4, 32, 0)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": _words(levels, 4, order), "qzeros": _words(zeros, 4, order), "scales": scales}, values


def compressed_shuffled(weight, shuffled):
    levels, scales, zeros, ids, values = _integers(weight, 4, 32, shuffled)
    tensors = {"packed": _words(levels.T, 4), "zero_point": _words(zeros, 4).T, "g_idx": ids.int()}
    tensors["scale"] = scales.T.to(weight.dtype)
    return {f"weight_{name}": tensor for name, tensor in tensors.items()}, values


class Format(NamedTuple):
    name: str  # that `plan` and `status` give
    writers: dict  # by a part of a module's name. The first that fits counts, and None leaves the module plain.
    config: dict | None = None  # the quantization_config
    modelopt: dict | None = None  # what hf_quant_config.json says
    others: dict | None = None  # other keys of config.json


def _compressed_config(form, ignore=(), **weights):
    group = {"targets": ["Linear"], "weights": weights}
    config = {"quant_method": "compressed-tensors", "format": form, "ignore": ["lm_head", *ignore]}
    return config | {"config_groups": {"group_0": group}}


def _compressed(name, form, **weights):
    writer = partial(compressed, form=form, weights=weights | {"type": "float"})
    return Format(name, {"_proj": writer}, _compressed_config(form, type="float", **weights))


def _shuffling(writer):
    """Each expert has orders of its own. Only gate and up share one."""
    parts = "down_proj", "experts.0.", "experts.1.", "q_proj", "k_proj", "_proj"
    return {part: partial(writer, shuffled=seed) for seed, part in enumerate(parts, 1)}


def _layers(algorithm, *modules):
    return {f"model.layers.{layer}.{module}": {"quant_algo": algorithm} for layer in (0, 1) for module in modules}


_DEEPSEEK = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": BLOCK}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": False}
_MIXED = _layers("FP8", "self_attn.q_proj", "self_attn.o_proj", "mlp.shared_expert.down_proj")
_MIXED |= _layers("W4A16_NVFP4", "self_attn.v_proj", "mlp.experts") | {"lm_head": {"quant_algo": "NVFP4"}}
_REQUANTIZED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": _layers("NVFP4", "mlp.experts")}
FORMATS = {
    "modelopt nvfp4": Format(
        "nvfp4",
        {"layers.1.self_attn": None, "_proj": to_nvfp4},
        modelopt={
            "quant_algo": "NVFP4",
            "kv_cache_quant_algo": "FP8",
            "exclude_modules": ["model.layers.1.self_attn*"],
        },
    ),
    "modelopt fp8": Format("fp8", {"_proj": modelopt_fp8}, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt fp8 rows": Format(
        "fp8", {"_proj": partial(modelopt_fp8, by_row=True)}, modelopt={"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    ),
    "modelopt mixed": Format(
        "mixed (fp8, nvfp4)",
        dict.fromkeys(["v_proj", ".experts.", "lm_head"], to_nvfp4)
        | dict.fromkeys(["q_proj", "o_proj", "down_proj"], modelopt_fp8),
        modelopt={"quant_algo": "MIXED_PRECISION", "quantized_layers": _MIXED},
    ),
    "fp8 tensors": Format("fp8", {"_proj": modelopt_fp8}, {"quant_method": "fp8", "activation_scheme": "static"}),
    "fp8 ue8m0": Format(
        "fp8", {"_proj": partial(deepseek_fp8, name="weight_scale_inv", dtype=torch.float32)}, _DEEPSEEK
    ),
    "deepseek v4": Format(
        "mixed (fp8, mxfp4)",
        {".experts.": deepseek_fp4, "_proj": deepseek_fp8},
        _DEEPSEEK,
        None,
        {"expert_dtype": "fp4"},
    ),
    "deepseek v4 nvfp4": Format(
        "mixed (fp8, nvfp4)",
        {".experts.": to_nvfp4, "_proj": deepseek_fp8},
        _DEEPSEEK | _REQUANTIZED,
        _REQUANTIZED | {"exclude_modules": ["*.self_attn.*"]},
        {"expert_dtype": "fp4"},
    ),
    "compressed fp8 blocks": _compressed("fp8", "float-quantized", num_bits=8, strategy="block", block_structure=BLOCK),
    "compressed fp8 tensors": _compressed("fp8", "float-quantized", num_bits=8, strategy="tensor"),
    "compressed nvfp4": _compressed(
        "nvfp4", "nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=16, scale_dtype=str(E4M3)
    ),
    "compressed mxfp4": _compressed(
        "mxfp4", "mxfp4-pack-quantized", num_bits=4, strategy="group", group_size=32, scale_dtype="torch.uint8"
    ),
    "compressed shuffled": Format(
        "int4",
        _shuffling(compressed_shuffled),
        _compressed_config("pack-quantized", num_bits=4, group_size=32, symmetric=False, actorder="group"),
    ),
    "gptq": Format("int4", {"_proj": gptq}, _GPTQ),
    "gptq v2 mixed": Format(
        "mixed (int4, int8)",
        {"down_proj": None, "k_proj": partial(gptq, bits=8, group=-1, version=2), "_proj": partial(gptq, version=2)},
        _GPTQ
        | {
            "checkpoint_format": "gptq_v2",
            "dynamic": {"-:.*down_proj": {}, "+:.*k_proj": {"bits": 8, "group_size": -1}},
        },
    ),
    "gptq shuffled": Format("int4", _shuffling(gptq), _GPTQ | {"desc_act": True}),
    "awq": Format(
        "int4",
        {"shared_expert": None, "_proj": awq},
        {
            "quant_method": "awq",
            "bits": 4,
            "group_size": 32,
            "version": "GEMM",
            "modules_to_not_convert": ["shared_expert"],
        },
    ),
}


def write_format(plain, folder, form):
    """Returns the quantized checkpoint, a plain one with the weights that it stands for, and those by module."""
    torch.manual_seed(0)
    stored, values = load_tensors(plain), {}
    for name in sorted(name for name in stored if name.endswith(".weight")):
        module = name.removesuffix(".weight")
        if writer := next((writer for part, writer in form.writers.items() if part in module), None):
            tensors, values[module] = writer(stored.pop(name))
            stored |= {f"{module}.{part}": tensor for part, tensor in tensors.items()}
    dequantized = load_tensors(plain) | {f"{module}.weight": own for module, own in values.items()}
    quantized = save_copy(plain, folder / "quantized", stored, form.config)
    config = json.loads((quantized / "config.json").read_text())
    (quantized / "config.json").write_text(json.dumps(config | (form.others or {})))
    if form.modelopt:
        described = {"producer": {"name": "modelopt"}, "quantization": form.modelopt}
        (quantized / "hf_quant_config.json").write_text(json.dumps(described))
    return quantized, save_copy(plain, folder / "dequantized", dequantized, None), values
