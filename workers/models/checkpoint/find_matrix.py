"""Finding a module's matrix in a checkpoint, however it is quantized."""

from typing import Any

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import Quantization
from moesaic.workers.models.checkpoint import compressed_tensors
from moesaic.workers.models.checkpoint.index import Checkpoint
from moesaic.workers.models.checkpoint.stored_formats import BlockScaled, Packed, Weight

MXFP4 = Quantization(4, 32, floats=True)
_SUPPORTED = f"fp8 in blocks, mxfp4, and {compressed_tensors.METHOD} with int4, int8 or fp8 weights"


def check_quantization(config: Any) -> Quantization:
    """Refuses a `quantization_config` that cannot be honoured. Returns its usual form; a group of 0 is a whole row."""
    method = config.get("quant_method") if isinstance(config, dict) else None
    if method == compressed_tensors.METHOD:
        return compressed_tensors.check_config(config)
    if method == "mxfp4":
        return MXFP4
    if method != "fp8":
        raise CheckpointError(f"quantization '{method or config}' is not supported; supported: {_SUPPORTED}")
    block = config.get("weight_block_size")
    if not (isinstance(block, list) and len(block) == 2 and all(type(side) is int and side > 0 for side in block)):
        raise CheckpointError(
            f"quantization 'fp8' without a weight_block_size is not supported; supported: {_SUPPORTED}"
        )
    compressed_tensors.expect(config, "fmt", ("e4m3", None))
    return Quantization(8, block[1], floats=True)


class Matrices:
    """Finds matrices in a checkpoint. A module's own tensors say how it is quantized, so any may be left plain."""

    def __init__(self, checkpoint: Checkpoint, quantization_config: Any = None) -> None:
        self.checkpoint = checkpoint
        self._config = quantization_config or {}

    def __contains__(self, module: str) -> bool:
        return f"{module}.weight" in self.checkpoint or f"{module}.weight_packed" in self.checkpoint

    def find(self, module: str, outputs: int, inputs: int) -> Weight:
        checkpoint = self.checkpoint
        name = f"{module}.weight"
        if f"{name}_packed" in checkpoint:
            self._expect(module, compressed_tensors.METHOD)
            return compressed_tensors.find_packed(checkpoint, self._config, module, outputs, inputs)
        if f"{name}_scale" in checkpoint:
            self._expect(module, compressed_tensors.METHOD)
            return compressed_tensors.find_fp8(checkpoint, module, outputs, inputs)
        if f"{name}_scale_inv" not in checkpoint:
            return checkpoint.tensor(name, outputs, inputs)
        self._expect(module, "fp8")
        rows, columns = self._config["weight_block_size"]
        levels = checkpoint.tensor(name, outputs, inputs, dtypes=("F8_E4M3",))
        scales = checkpoint.tensor(f"{name}_scale_inv", -(-outputs // rows), -(-inputs // columns))
        return BlockScaled((outputs, inputs), levels, scales, (rows, columns))

    def find_mxfp4(self, name: str, count: int, outputs: int, inputs: int) -> list[Weight]:
        """A stack of matrices."""
        self._expect(name, "mxfp4")
        if inputs % MXFP4.group:
            raise CheckpointError(f"{name} has rows of {inputs}, but MXFP4's are multiples of {MXFP4.group}")
        shape = count, outputs, inputs // MXFP4.group
        levels = self.checkpoint.tensor(f"{name}_blocks", *shape, MXFP4.group // 2, dtypes=("U8",))
        scales = self.checkpoint.tensor(f"{name}_scales", *shape, dtypes=("U8",))
        return [Packed((outputs, inputs), MXFP4, levels.row(index), scales.row(index), None) for index in range(count)]

    def _expect(self, module: str, method: str) -> None:
        if self._config.get("quant_method") != method:
            raise CheckpointError(f"{module} is quantized, but config.json has no quantization_config for {method}")
