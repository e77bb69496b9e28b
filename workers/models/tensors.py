"""Reading weights into tensors."""

import torch
from torch import Tensor

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint import Extent
from moesaic.workers.models.spec import ExpertWeights

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def read_tensor(extent: Extent, dtype: torch.dtype) -> Tensor:
    # Not mapped: a mapped file counts as resident memory, and kills the process if it is cut short.
    raw = torch.empty(extent.nbytes, dtype=torch.uint8)
    try:
        with extent.path.open("rb") as file:
            file.seek(extent.offset)
            count = file.readinto(raw.numpy().data)
    except OSError as error:
        raise CheckpointError(f"cannot read shard {extent.path}: {error.strerror}") from None
    if count != extent.nbytes:
        raise CheckpointError(f"shard {extent.path} was cut short while it was being read")
    return raw.view(_DTYPES[extent.dtype]).view(extent.shape).to(dtype)


def read_expert(weights: ExpertWeights, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    return read_tensor(weights.gate, dtype), read_tensor(weights.up, dtype), read_tensor(weights.down, dtype)
