"""Writing shards in the compressed-tensors format, and foretelling their size."""

import json
import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from moesaic.workers.kernels.quantized import pack_levels
from moesaic.workers.models.checkpoint.index import INDEX
from moesaic.workers.models.checkpoint.read_tensors import DTYPES, read_tensor
from moesaic.workers.quantization.parts import Forms, Module, Source
from moesaic.workers.quantization.rounding import Rounded

_SHARD_BYTES = 512 << 20  # a whole shard is held in memory until it is written
_ENTRY_BYTES = 104  # for a tensor in a shard's header, beside the name of its module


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


def packed_tensors(module: Module, matrix: Rounded, bits: int) -> dict[str, Tensor]:
    """Return the tensors that store one quantized module, by their names in the checkpoint."""
    tensors = {
        "weight_packed": pack_levels(matrix.levels, bits),
        "weight_scale": matrix.scales,
        "weight_shape": torch.tensor(matrix.levels.shape),
    }
    if matrix.zeros is not None:
        tensors["weight_zero_point"] = pack_levels(matrix.zeros.T, bits).T
    if module.bias:
        tensors["bias"] = read_tensor(module.bias, DTYPES[module.bias.extents[0].dtype])
    return {f"{module.name}.{part}": tensor for part, tensor in tensors.items()}


def packed_bytes(forms: Forms, scale_dtype: torch.dtype) -> int:
    """The most that the tensors of these modules add to the shards."""
    total = 0
    for module, form in forms.items():
        outputs, inputs = module.weight.shape
        groups = inputs // form.group
        sizes = [outputs * inputs * form.bits // 8, outputs * groups * scale_dtype.itemsize, 2 * torch.int64.itemsize]
        if form.zeros:
            sizes.append(-(-outputs * form.bits // 32) * groups * torch.int32.itemsize)
        if module.bias:
            sizes.append(outputs * DTYPES[module.bias.extents[0].dtype].itemsize)
        total += sum(sizes) + len(sizes) * (len(module.name) + _ENTRY_BYTES)
    return total


def copy_bytes(source: Source, forms: Forms) -> int:
    """The most that the shards of a copy take."""
    kept_bytes = sum(extent.nbytes + len(name) + _ENTRY_BYTES for name, extent in source.kept(forms).items())
    return kept_bytes + packed_bytes(forms, source.scale_dtype)
