"""Writing a checkpoint in the compressed-tensors format."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from moesaic.workers.kernels.formats import Quantization
from moesaic.workers.kernels.quantized import pack_levels
from moesaic.workers.models.checkpoint.index import INDEX
from moesaic.workers.models.checkpoint.schemes import compressed_tensors
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.quantization.rounding import Rounded

_SHARD_BYTES = 512 << 20  # a whole shard is held in memory until it is written


class ShardWriter:
    """A writer of safetensors shards and their index."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: dict[str, Tensor] = {}
        self._shard_by_tensor: dict[str, str] = {}
        self._shards = 0
        self._pending_bytes = 0
        self._total_bytes = 0

    def add(self, tensors: dict[str, Tensor]) -> None:
        """Add tensors, which all go to the same shard."""
        self._pending |= {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        self._pending_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if self._pending_bytes >= _SHARD_BYTES:
            self._flush()

    def finish(self) -> None:
        if self._pending:
            self._flush()
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": self._shard_by_tensor}
        (self._folder / INDEX).write_text(json.dumps(index, indent=2))

    def _flush(self) -> None:
        self._shards += 1
        name = f"model-{self._shards:05}.safetensors"
        try:
            save_file(self._pending, self._folder / name, {"format": "pt"})
        except SafetensorError as error:
            code = re.search(r"os error (\d+)", str(error))
            raise OSError(int(code[1]) if code else 0, str(error)) from None
        (self._folder / name).chmod(self._folder.stat().st_mode & 0o666)  # safetensors ignores the umask
        self._shard_by_tensor |= dict.fromkeys(self._pending, name)
        self._total_bytes += self._pending_bytes
        self._pending = {}
        self._pending_bytes = 0


def packed_tensors(module: str, matrix: Rounded, bits: int) -> dict[str, Tensor]:
    """Return the tensors that store one quantized matrix, by their names in the checkpoint."""
    tensors = {
        "packed": pack_levels(matrix.levels, bits),
        "scale": matrix.scales,
        "shape": torch.tensor(matrix.levels.shape),
    }
    if matrix.zeros is not None:
        tensors["zero_point"] = pack_levels(matrix.zeros.T, bits).T
    return {f"{module}.weight_{part}": tensor for part, tensor in tensors.items()}


def quantization_config(
    spec: ModelSpec, quantization: Quantization, symmetric: bool, skipped: Collection[int]
) -> dict[str, Any]:
    """Return the `quantization_config` for config.json."""

    def pattern(layer: str) -> str:
        """A regular expression for every expert's matrices in the layers that match `layer`."""
        names = (re.escape(name).replace(r"\.0\.", rf"\.{layer}\.") for name in spec.expert_modules(0, 1))
        return "re:(" + "|".join(names).replace(r"experts\.1\.", r"experts\.\d+\.") + ")$"

    weights = {"type": "int", "num_bits": quantization.bits, "symmetric": symmetric, "dynamic": False}
    weights |= {"strategy": "group", "group_size": quantization.group}
    return {
        "quant_method": compressed_tensors.METHOD,
        "format": compressed_tensors.FORMAT,
        "quantization_status": "compressed",
        "config_groups": {
            "experts": {"targets": [pattern(r"\d+")], "weights": weights, "format": compressed_tensors.FORMAT}
        },
        "ignore": ["lm_head", *(pattern(str(layer)) for layer in sorted(skipped))],
        compressed_tensors.VERSION_KEY: compressed_tensors.VERSION,
    }
