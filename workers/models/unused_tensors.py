"""Refusing a checkpoint with tensors that the model would not use, since it would answer unlike its maker's."""

import re

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint.find_matrix import MATRIX_PARTS
from moesaic.workers.models.checkpoint.index import Checkpoint
from moesaic.workers.models.layers.model_spec import ModelSpec

# In any family. A family lists its own in `ModelSpec.unused_tensors`.
_HARMLESS = (
    r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)",  # they follow from config.json
    r".*\.weight_shape",  # of a packed matrix, likewise
    r".*\.weight_zero_point",  # of an FP8 matrix, which is symmetric; a packed matrix reads its own
    r".*\.(input|output|q|k|v|kv|prob)_(scale|zero_point)",  # for rounding rows and the KV cache, which are not rounded
    r".*\.(input_global_scale|activation_scale|k_bias|v_bias)",  # likewise
)
_LAYER = re.compile(r".*?\blayers\.(\d+)\.")


def refuse_unused(spec: ModelSpec, checkpoint: Checkpoint) -> None:
    """Raise `CheckpointError` for a tensor that nothing claimed. Call it once every weight has been located."""
    harmless = re.compile("|".join((*_HARMLESS, *spec.unused_tensors)))
    unused = [
        extent
        for extent in checkpoint.unclaimed()
        if extent.elements
        and not harmless.fullmatch(extent.name)
        and not _is_prediction(spec, checkpoint, extent.name)
        and not _is_spare_bias(checkpoint, extent.name)
    ]
    if unused:
        first = min(unused, key=lambda extent: extent.name)
        others = f", nor for {len(unused) - 1:,} more" if len(unused) > 1 else ""
        raise CheckpointError(
            f"the model that config.json describes has no place for the tensor {first.name} in {first.path}{others}:"
            " check that config.json belongs to these weights"
        )


def _is_prediction(spec: ModelSpec, checkpoint: Checkpoint, name: str) -> bool:
    """Whether the tensor is in a layer past the model's last, which predicts further tokens."""
    layer = _LAYER.match(name)
    marker = spec.prediction and spec.prediction.joining
    if not layer or not marker or int(layer[1]) < spec.depth:
        return False
    return any(f"{layer[0]}{marker}.{part}" in checkpoint for part in MATRIX_PARTS)


def _is_spare_bias(checkpoint: Checkpoint, name: str) -> bool:
    """AutoGPTQ gives every module a bias, and fills it with zeros where the model has none."""
    return name.endswith(".bias") and f"{name.removesuffix('bias')}g_idx" in checkpoint
