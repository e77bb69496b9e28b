"""Finding a module's matrix in a checkpoint, however it is quantized."""

from collections.abc import Callable
from typing import TypeVar

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import MXFP4, NVFP4, Quantization
from moesaic.workers.models.checkpoint.find_integers import find_compressed, find_transposed
from moesaic.workers.models.checkpoint.index import FLOATS, Checkpoint, Extent
from moesaic.workers.models.checkpoint.schemes import compressed_tensors, modelopt
from moesaic.workers.models.checkpoint.schemes.gptq_awq import AWQ, GPTQ
from moesaic.workers.models.checkpoint.schemes.scheme import Scheme
from moesaic.workers.models.checkpoint.stored_formats import BlockScaled, Packed, Weight, pick

Found = TypeVar("Found")
MATRIX_PARTS = ("weight", "weight_packed", "qweight")  # a module with a matrix has one of these

_FP8 = "F8_E4M3"
_OCTETS = ("U8", "I8")
_EXPONENTS = ("U8", "F8_E8M0")
_NOT_QUANTIZED = Scheme()


class Matrices:
    """Finds matrices in a checkpoint. A module's own tensors say how it is quantized, so any may be left plain."""

    def __init__(self, checkpoint: Checkpoint, scheme: Scheme = _NOT_QUANTIZED) -> None:
        self.checkpoint = checkpoint
        self.found: dict[str, Weight] = {}  # by module, in the order in which `find` was asked for them
        self._scheme = scheme
        self._formats: set[str] = set()

    @property
    def format_name(self) -> str:
        """The format of the quantized matrices that were found, or "" if there was none."""
        names = ", ".join(sorted(self._formats))
        return f"mixed ({names})" if len(self._formats) > 1 else names

    def __contains__(self, module: str) -> bool:
        return any(f"{module}.{part}" in self.checkpoint for part in MATRIX_PARTS)

    def each_expert(self, count: int, find: Callable[[int], Found]) -> tuple[Found, ...]:
        return tuple(map(find, range(count)))

    def find(self, module: str, outputs: int, inputs: int) -> Weight:
        weight = self.found[module] = self._find(module, outputs, inputs)
        if not isinstance(weight, Extent):
            self._formats.add(weight.form.name)
        return weight

    def find_stack(self, name: str, count: int, outputs: int, inputs: int, transposed: bool) -> list[Weight]:
        """A tensor of `count` matrices, which are plain or in FP8 blocks."""
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        if f"{name}_scale_inv" not in self.checkpoint:
            matrices = map(self.checkpoint.tensor(name, count, *shape).row, range(count))
            return [pick(matrix, range(outputs), transposed=True) if transposed else matrix for matrix in matrices]
        self._expect(name, "fp8")
        self._formats.add("fp8")
        levels = self.checkpoint.tensor(name, count, *shape, dtypes=(_FP8,))
        block = self._blocks(outputs, inputs)[0]
        grid = _grid(outputs, inputs, block)
        scales = self._fp8_scales(f"{name}_scale_inv", count, *(grid[::-1] if transposed else grid))
        return [BlockScaled((outputs, inputs), levels.row(e), scales.row(e), block, transposed) for e in range(count)]

    def find_mxfp4(self, name: str, count: int, outputs: int, inputs: int) -> list[Weight]:
        """A stack of matrices, as gpt-oss has them."""
        self._expect(name, "mxfp4")
        self._formats.add(MXFP4.name)
        shape = count, outputs, _count_groups(name, inputs, MXFP4)
        levels = self.checkpoint.tensor(f"{name}_blocks", *shape, MXFP4.group // 2, dtypes=("U8",))
        scales = self.checkpoint.tensor(f"{name}_scales", *shape, dtypes=("U8",))
        return [Packed((outputs, inputs), MXFP4, levels.row(index), scales.row(index)) for index in range(count)]

    def _find(self, module: str, outputs: int, inputs: int) -> Extent | Packed | BlockScaled:
        checkpoint = self.checkpoint
        name = f"{module}.weight"
        if f"{module}.qweight" in checkpoint:
            self._expect(module, GPTQ, AWQ)
            return find_transposed(checkpoint, self._scheme, module, outputs, inputs)
        if f"{name}_packed" in checkpoint:
            self._expect(module, compressed_tensors.METHOD)
            if checkpoint[f"{name}_packed"].dtype not in _OCTETS:
                return find_compressed(checkpoint, self._scheme, module, outputs, inputs)
            is_nvfp4 = checkpoint[f"{name}_scale"].dtype == _FP8
            factor = f"{name}_global_scale" if is_nvfp4 else ""
            return self._find_fp4(f"{name}_packed", f"{name}_scale", factor, outputs, inputs)
        is_fp4 = checkpoint[name].dtype in _OCTETS
        if f"{name}_scale" in checkpoint:
            if is_fp4:
                self._expect(module, modelopt.METHOD)
                return self._find_fp4(name, f"{name}_scale", f"{name}_scale_2", outputs, inputs)
            self._expect(module, compressed_tensors.METHOD, modelopt.METHOD, "fp8")
            return self._find_fp8(name, f"{name}_scale", outputs, inputs)
        # DeepSeek-V4 has the second name. The first has "inv" because a weight was divided by it.
        scales = next((own for own in (f"{name}_scale_inv", f"{module}.scale") if own in checkpoint), "")
        if not scales or (scales.endswith(".scale") and checkpoint[name].dtype in FLOATS):
            return checkpoint.tensor(name, outputs, inputs)
        self._expect(module, "fp8")
        return (
            self._find_fp4(name, scales, "", outputs, inputs)
            if is_fp4
            else self._find_fp8(name, scales, outputs, inputs)
        )

    def _find_fp4(self, levels: str, scales: str, factor: str, outputs: int, inputs: int) -> Packed:
        """NVFP4 if it has a `factor`, and otherwise MXFP4."""
        checkpoint = self.checkpoint
        form = NVFP4 if factor else MXFP4
        groups = _count_groups(levels, inputs, form)
        return Packed(
            (outputs, inputs),
            form,
            checkpoint.tensor(levels, outputs, inputs // 2, dtypes=_OCTETS),
            checkpoint.tensor(scales, outputs, groups, dtypes=(_FP8,) if factor else _EXPONENTS),
            factor=checkpoint.tensor(factor, *(1 for _ in checkpoint[factor].shape)) if factor else None,
            divides=factor.endswith("_global_scale"),
        )

    def _find_fp8(self, levels: str, scales: str, outputs: int, inputs: int) -> BlockScaled:
        matrix = self.checkpoint.tensor(levels, outputs, inputs, dtypes=(_FP8,))
        shape = self.checkpoint[scales].shape
        grid = (*shape, 1, 1)[:2]  # one scale may be a scalar, and one for each row a vector
        blocks = self._blocks(outputs, inputs)
        block = next((own for own in blocks if _grid(outputs, inputs, own) == grid), blocks[0])
        expected = _grid(outputs, inputs, block)
        found = self._fp8_scales(scales, *(expected[: len(shape)] if grid == expected else expected))
        return BlockScaled((outputs, inputs), matrix, found, block)

    def _fp8_scales(self, name: str, *shape: int) -> Extent:
        return self.checkpoint.tensor(name, *shape, dtypes=(*FLOATS, *_EXPONENTS))

    def _blocks(self, outputs: int, inputs: int) -> list[tuple[int, int]]:
        """The block shapes that may share a scale in an FP8 matrix: the config's, then a row, then the whole."""
        rules = (rule for rule in self._scheme.rules if rule.form.is_fp8)
        described = [(rule.block_rows or outputs, rule.form.group or inputs) for rule in rules]
        return [*described, (1, inputs), (outputs, inputs)]

    def _expect(self, module: str, *methods: str) -> None:
        if not any(method in self._scheme.methods for method in methods):
            raise CheckpointError(
                f"{module} is quantized, but config.json has no quantization_config for {' or '.join(methods)}"
            )


def _grid(outputs: int, inputs: int, block: tuple[int, int]) -> tuple[int, int]:
    return -(-outputs // block[0]), -(-inputs // block[1])


def _count_groups(name: str, inputs: int, form: Quantization) -> int:
    if inputs % form.group:
        raise CheckpointError(f"{name} has rows of {inputs}, but {form.name.upper()}'s are multiples of {form.group}")
    return inputs // form.group
