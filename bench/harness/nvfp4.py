"""Quantizing to NVFP4, in the form that NVIDIA's Model Optimizer writes. The tests use it too."""

import json
from pathlib import Path

import torch
from torch import Tensor

from moesaic.cluster.convert.quantize_checkpoint import copy_small_files
from moesaic.workers.models.checkpoint.index import Checkpoint
from moesaic.workers.models.checkpoint.read_tensors import DTYPES, read_tensor
from moesaic.workers.models.model import open_model
from moesaic.workers.quantization.writer import ShardWriter

GROUP = 16
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def to_e2m1(values: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest four-bit numbers: packed two to a byte with the first in the low bits, and as floats."""
    sizes = torch.bucketize(values.abs(), (E2M1[1:] + E2M1[:-1]) / 2)
    codes = torch.where(values < 0, sizes + 8, sizes).to(torch.uint8).flatten(1)
    return codes[:, ::2] | codes[:, 1::2] << 4, E2M1[sizes].copysign(values)


def to_nvfp4(weight: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """A module's tensors by their names in it, and the float32 weights that they stand for."""
    groups = weight.float().view(len(weight), -1, GROUP)
    factor = groups.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2) / (6 * factor)).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    steps = (scales.float() * factor)[..., None]
    packed, levels = to_e2m1(groups / steps)
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.tensor(0.01)}
    return tensors, (levels * steps).flatten(1)


def write_nvfp4_experts(source: Path, target: Path) -> Path:
    """Copy a checkpoint with its routed experts in NVFP4."""
    model = open_model(source)
    target.mkdir()
    writer = ShardWriter(target)
    replaced: set[str] = set()
    for layer, weights in zip(model.spec.routed_layers, model.weights.moe_layers, strict=True):
        for index, expert in enumerate(weights.experts):
            replaced.update(extent.name for extent in expert.extents)
            for module, matrix in zip(model.spec.expert_modules(layer, index), expert.matrices, strict=True):
                tensors, _ = to_nvfp4(read_tensor(matrix, torch.float32))
                writer.add({f"{module}.{name}": tensor for name, tensor in tensors.items()})
    for extent in Checkpoint(source):
        if extent.name not in replaced:
            writer.add({extent.name: read_tensor(extent, DTYPES[extent.dtype])})
    writer.finish()
    copy_small_files(source, target)
    (target / "config.json").write_bytes((source / "config.json").read_bytes())
    described = {"quant_algo": "NVFP4", "group_size": GROUP, "exclude_modules": ["lm_head", "*.self_attn*"]}
    (target / "hf_quant_config.json").write_text(json.dumps({"quantization": described}))
    return target
