"""The compressed-tensors library as the reference for its own format."""

import json
import shutil

import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from compressed_tensors.utils.match import match_name
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json

QUANTIZABLE = {"hidden_size": 192, "intermediate_size": 64}


def load_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def save_copy(folder, target, tensors, quantization_config):
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("model*"))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, target / "model.safetensors")
    edit_json(target / "config.json", quantization_config=quantization_config)
    return target


def decompress(folder, target):
    """A plain copy. It finds the packed modules as the library's users do: by the config's targets."""
    config = QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    tensors = load_tensors(folder)
    for module in {name.rpartition(".")[0] for name in tensors}:
        schemes = [own for own in config.config_groups.values() if any(match_name(module, p) for p in own.targets)]
        if schemes and not any(match_name(module, pattern) for pattern in config.ignore):
            [scheme] = schemes
            own = {
                n.removeprefix(f"{module}."): tensors.pop(n) for n in list(tensors) if n.startswith(f"{module}.weight")
            }
            tensors[f"{module}.weight"] = PackedQuantizationCompressor.decompress(own, scheme)["weight"]
    return save_copy(folder, target, tensors, None)


def compress(folder, target, **weights):
    """A copy with every projection packed, attention's too, as llm-compressor's recipes leave it."""
    arguments, tensors = QuantizationArgs(type="int", **weights), load_tensors(folder)
    scheme = QuantizationScheme(targets=["re:.*_proj$"], weights=arguments)
    for name in [name for name in tensors if name.endswith("moe.input_linear.weight")]:
        moe = name.removesuffix("input_linear.weight")
        for e, (gated, down) in enumerate(
            zip(tensors.pop(name), tensors.pop(f"{moe}output_linear.weight"), strict=True)
        ):
            parts = zip(("gate", "up", "down"), (*gated.chunk(2), down), strict=True)
            tensors |= {f"{moe}experts.{e}.{part}_proj.weight": matrix for part, matrix in parts}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        groups = tensors[name].unflatten(1, (-1, arguments.group_size or tensors[name].shape[1]))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), arguments)
        own = {"weight": tensors.pop(name), "weight_scale": scale.to(torch.float16).float(), "weight_zero_point": zero}
        packed = PackedQuantizationCompressor.compress(own, scheme)
        tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in packed.items()}
    config = QuantizationConfig(config_groups={"g": scheme}, format="pack-quantized", quantization_status="compressed")
    return save_copy(folder, target, tensors, config.model_dump(mode="json"))
