"""Checkpoints in the compressed-tensors format, with weights packed as int4 or int8, or as FP8."""

from typing import Any

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import GROUP_MULTIPLE, Quantization
from moesaic.workers.models.checkpoint.index import Checkpoint
from moesaic.workers.models.checkpoint.stored_formats import BlockScaled, Packed

METHOD = "compressed-tensors"
FORMAT = "pack-quantized"
VERSION_KEY = "moesaic_format_version"  # in the config that `moesaic convert` writes; other readers ignore it
VERSION = 1

_BITS = (4, 8)
_WEIGHT_CHOICES: dict[str, tuple[object, ...]] = {
    "type": ("int", None),
    "num_bits": (*_BITS, None),
    "strategy": ("group", "channel", None),
    "actorder": ("weight", "static", False, None),  # these leave the columns in order
}
_FLOATS = "float-quantized"
_FLOAT_CHOICES: dict[str, tuple[object, ...]] = {
    "type": ("float",),
    "num_bits": (8, None),
    "strategy": ("channel",),
    "symmetric": (True, None),
}


def check_config(config: dict[str, Any]) -> Quantization:
    """`check_quantization` for this format."""
    if config.get(VERSION_KEY, VERSION) != VERSION:
        raise CheckpointError(f"the checkpoint has format version {config[VERSION_KEY]}, which needs a later Moesaic")
    expect(config, "quantization_status", ("compressed", None))
    for key in ("kv_cache_scheme", "transform_config", "moe_sparsity_config"):
        expect(config, key, (None, {}))
    if isinstance(sparsity := config.get("sparsity_config"), dict):
        expect(sparsity, "format", ("dense", None))
    groups = config.get("config_groups")
    schemes = list(groups.values()) if isinstance(groups, dict) else []
    if not schemes or not all(isinstance(s, dict) and isinstance(s.get("weights"), dict) for s in schemes):
        raise CheckpointError("quantization_config must spell out `weights` in each of its config_groups")
    for scheme in schemes:
        expect(described := scheme if scheme.get("format") else config, "format", (FORMAT, _FLOATS))
        floats = described["format"] == _FLOATS
        # FP8 weights do not depend on how their rows would be rounded, and here no row is.
        for key in ("output_activations",) if floats else ("input_activations", "output_activations"):
            expect(scheme, key, (None,))
        for key, choices in (_FLOAT_CHOICES if floats else _WEIGHT_CHOICES).items():
            expect(scheme["weights"], key, choices)
    first = schemes[0]["weights"]
    return Quantization(first.get("num_bits") or 8, max(first.get("group_size") or 0, 0), first.get("type") == "float")


def expect(values: dict[str, Any], key: str, choices: tuple[object, ...]) -> None:
    if (value := values.get(key)) not in choices:
        supported = ", ".join(str(choice) for choice in choices if choice) or "none"
        found = "set" if isinstance(value, dict) else repr(value)
        raise CheckpointError(
            f"{key} in quantization_config is {found}, which is not supported; supported: {supported}"
        )


def find_packed(checkpoint: Checkpoint, config: dict[str, Any], module: str, outputs: int, inputs: int) -> Packed:
    """Find an int4 or int8 matrix. Its tensors' shapes say which scheme it has."""
    prefix = f"{module}.weight"
    needs_zeros = all(scheme["weights"].get("symmetric") is False for scheme in config["config_groups"].values())
    if f"{prefix}_g_idx" in checkpoint:
        raise CheckpointError(f"{module} has columns in activation order (weight_g_idx), which is not supported")
    words, groups = (checkpoint[f"{prefix}_{part}"].elements // outputs for part in ("packed", "scale"))
    if not groups or inputs % (groups * GROUP_MULTIPLE):
        raise CheckpointError(
            f"{module} has {groups} scales for a row of {inputs}, but groups must be multiples of {GROUP_MULTIPLE}"
        )
    bits = 4 if words < inputs // 4 else 8
    levels = checkpoint.tensor(f"{prefix}_packed", outputs, inputs * bits // 32, dtypes=("I32",))
    scales = checkpoint.tensor(f"{prefix}_scale", outputs, groups)
    zeros = None
    if (name := f"{prefix}_zero_point") in checkpoint or needs_zeros:
        rows = outputs if checkpoint[name].dtype == "I8" else -(-outputs * bits // 32)
        zeros = checkpoint.tensor(name, rows, groups, dtypes=("I32", "I8"))
    return Packed((outputs, inputs), Quantization(bits, inputs // groups), levels, scales, zeros)


def find_fp8(checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> BlockScaled:
    """Find an FP8 matrix with a scale for each row."""
    levels = checkpoint.tensor(f"{module}.weight", outputs, inputs, dtypes=("F8_E4M3",))
    return BlockScaled((outputs, inputs), levels, checkpoint.tensor(f"{module}.weight_scale", outputs, 1), (1, inputs))
