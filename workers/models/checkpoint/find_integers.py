"""Finding a matrix of int4 or int8 levels. Its tensors' shapes say how wide the levels and the groups are."""

import math

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import GROUP_MULTIPLE, Quantization, ScaleType
from moesaic.workers.models.checkpoint.index import Checkpoint, Extent
from moesaic.workers.models.checkpoint.schemes.gptq_awq import AWQ
from moesaic.workers.models.checkpoint.schemes.scheme import Scheme
from moesaic.workers.models.checkpoint.stored_formats import Packed, Packing

_SCALE_TYPES: dict[str, ScaleType] = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_WORDS = ("I32",)


def find_compressed(checkpoint: Checkpoint, scheme: Scheme, module: str, outputs: int, inputs: int) -> Packed:
    """As compressed-tensors stores it."""
    prefix = f"{module}.weight"
    words, groups = (checkpoint[f"{prefix}_{part}"].elements // outputs for part in ("packed", "scale"))
    if not groups or inputs % (groups * GROUP_MULTIPLE):
        raise CheckpointError(
            f"{module} has {groups} scales for a row of {inputs}, but groups must be multiples of {GROUP_MULTIPLE}"
        )
    bits = 4 if words < inputs // 4 else 8
    levels = checkpoint.tensor(f"{prefix}_packed", outputs, inputs * bits // 32, dtypes=_WORDS)
    scales = checkpoint.tensor(f"{prefix}_scale", outputs, groups)
    zeros = None
    if (name := f"{prefix}_zero_point") in checkpoint or all(rule.form.zeros for rule in scheme.rules):
        rows = outputs if checkpoint[name].dtype == "I8" else -(-outputs * bits // 32)
        zeros = checkpoint.tensor(name, rows, groups, dtypes=("I32", "I8"))
    form = Quantization(bits, inputs // groups, scales=_SCALE_TYPES[scales.dtype], zeros=bool(zeros))
    group_ids = _find_group_ids(checkpoint, f"{prefix}_g_idx", inputs)
    return Packed((outputs, inputs), form, levels, scales, zeros, group_ids=group_ids, is_shuffled=bool(group_ids))


def find_transposed(checkpoint: Checkpoint, scheme: Scheme, module: str, outputs: int, inputs: int) -> Packed:
    """As GPTQ and AWQ store it: [inputs, outputs], with GPTQ's words down the columns and AWQ's along the rows."""
    packing: Packing = "awq" if AWQ in scheme.methods else "gptq" if scheme.zeros_less_one else "gptq_v2"
    bits = 4 if checkpoint[f"{module}.qweight"].elements < outputs * inputs // 4 else 8
    groups = checkpoint[f"{module}.scales"].elements // outputs
    sizes = [rule.form.group or inputs for rule in scheme.rules]  # the last group of a row may be short
    group = next((size for size in (*sizes, inputs) if math.ceil(inputs / size) == groups), 0)
    if not group:
        raise CheckpointError(f"{module} has {groups} scales for a row of {inputs}, but group_size is {sizes[-1]}")
    shape = (inputs, outputs * bits // 32) if packing == "awq" else (inputs * bits // 32, outputs)
    levels = checkpoint.tensor(f"{module}.qweight", *shape, dtypes=_WORDS)
    scales = checkpoint.tensor(f"{module}.scales", groups, outputs)
    zeros = checkpoint.tensor(f"{module}.qzeros", groups, outputs * bits // 32, dtypes=_WORDS)
    form = Quantization(bits, group, scales=_SCALE_TYPES[scales.dtype], zeros=True)
    group_ids = _find_group_ids(checkpoint, f"{module}.g_idx", inputs)
    is_shuffled = bool(group_ids) and any(rule.is_shuffled for rule in scheme.rules)
    return Packed(
        (outputs, inputs), form, levels, scales, zeros, packing=packing, group_ids=group_ids, is_shuffled=is_shuffled
    )


def _find_group_ids(checkpoint: Checkpoint, name: str, inputs: int) -> Extent | None:
    return checkpoint.tensor(name, inputs, dtypes=("I32", "I64")) if name in checkpoint else None
