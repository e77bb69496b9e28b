"""Checkpoints in the compressed-tensors format, with weights packed as int4 or int8."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import GROUP_MULTIPLE, Quantization
from moesaic.workers.models.checkpoint import Checkpoint, Extent

METHOD, FORMAT = "compressed-tensors", "pack-quantized"
# Of what `moesaic convert` writes. Other readers ignore the key.
VERSION_KEY, VERSION = "moesaic_format_version", 1

_BITS = (4, 8)
_WEIGHT_CHOICES: dict[str, tuple[object, ...]] = {
    "type": ("int", None),
    "num_bits": (*_BITS, None),
    "strategy": ("group", "channel", None),
    "actorder": ("weight", "static", False, None),  # these leave the columns in order
}


@dataclass(frozen=True)
class Packed:
    """A quantized [outputs, inputs] matrix."""

    shape: tuple[int, int]
    quantization: Quantization
    levels: Extent
    scales: Extent
    zeros: Extent | None  # signed bytes, or packed like levels but down the columns; None if symmetric

    @property
    def elements(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def extents(self) -> tuple[Extent, ...]:
        return self.levels, self.scales, *([self.zeros] if self.zeros else [])


Weight: TypeAlias = Extent | Packed


def check_quantization(config: Any) -> bool:
    """Refuses a `quantization_config` that cannot be honoured. Returns whether every matrix needs zero points."""
    method = config.get("quant_method") if isinstance(config, dict) else config
    if method != METHOD or not isinstance(config, dict):
        raise CheckpointError(
            f"quantization '{method}' is not supported; supported: {METHOD} with int4 or int8 weights"
        )
    if config.get(VERSION_KEY, VERSION) != VERSION:
        raise CheckpointError(f"the checkpoint has format version {config[VERSION_KEY]}, which needs a later Moesaic")
    _expect(config, "quantization_status", ("compressed", None))
    for key in ("kv_cache_scheme", "transform_config", "moe_sparsity_config"):
        _expect(config, key, (None, {}))
    if isinstance(sparsity := config.get("sparsity_config"), dict):
        _expect(sparsity, "format", ("dense", None))
    groups = config.get("config_groups")
    schemes = list(groups.values()) if isinstance(groups, dict) else []
    if not schemes or not all(isinstance(s, dict) and isinstance(s.get("weights"), dict) for s in schemes):
        raise CheckpointError("quantization_config must spell out `weights` in each of its config_groups")
    for scheme in schemes:
        _expect(scheme if scheme.get("format") else config, "format", (FORMAT,))
        for key in ("input_activations", "output_activations"):
            _expect(scheme, key, (None,))
        for key, choices in _WEIGHT_CHOICES.items():
            _expect(scheme["weights"], key, choices)
    return all(scheme["weights"].get("symmetric") is False for scheme in schemes)


def _expect(values: dict[str, Any], key: str, choices: tuple[object, ...]) -> None:
    if (value := values.get(key)) not in choices:
        supported = ", ".join(str(choice) for choice in choices if choice) or "none"
        found = "set" if isinstance(value, dict) else repr(value)
        raise CheckpointError(
            f"{key} in quantization_config is {found}, which is not supported; supported: {supported}"
        )


class Matrices:
    """Finds a module's matrix in a checkpoint, packed or plain. Its tensors' shapes say which scheme it has."""

    def __init__(self, checkpoint: Checkpoint, quantization_config: Any = None) -> None:
        self.checkpoint = checkpoint
        self._is_quantized = bool(quantization_config)
        self._needs_zeros = self._is_quantized and check_quantization(quantization_config)

    def __contains__(self, module: str) -> bool:
        return f"{module}.weight" in self.checkpoint or f"{module}.weight_packed" in self.checkpoint

    def find(self, module: str, outputs: int, inputs: int) -> Weight:
        checkpoint, prefix = self.checkpoint, f"{module}.weight"
        if f"{prefix}_packed" not in checkpoint:
            return checkpoint.tensor(prefix, outputs, inputs)
        if not self._is_quantized:
            raise CheckpointError(f"{module} is packed, but config.json has no quantization_config")
        if f"{prefix}_g_idx" in checkpoint:
            raise CheckpointError(f"{module} has columns in activation order (weight_g_idx), which is not supported")
        words, groups = (checkpoint[f"{prefix}_{part}"].elements // outputs for part in ("packed", "scale"))
        if not groups or inputs % (groups * GROUP_MULTIPLE):
            raise CheckpointError(
                f"{module} has {groups} scales for a row of {inputs}, but groups must be multiples of {GROUP_MULTIPLE}"
            )
        bits = 4 if words < inputs // 4 else 8
        levels = checkpoint.tensor(f"{prefix}_packed", outputs, inputs * bits // 32, dtypes=("I32",))
        scales, zeros = checkpoint.tensor(f"{prefix}_scale", outputs, groups), None
        if (name := f"{prefix}_zero_point") in checkpoint or self._needs_zeros:
            rows = outputs if checkpoint[name].dtype == "I8" else -(-outputs * bits // 32)
            zeros = checkpoint.tensor(name, rows, groups, dtypes=("I32", "I8"))
        return Packed((outputs, inputs), Quantization(bits, inputs // groups), levels, scales, zeros)
