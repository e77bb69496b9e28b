"""Tensors as the addresses that the C++ kernels take."""

import torch
from torch import Tensor, float32, int32

from moesaic.workers.kernels.interface import Paging


def address_of(tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """The tensor's address, once it is known to have the layout that the C++ side will assume."""
    if tensor.dtype is not dtype or not tensor.is_contiguous() or (shape and tensor.shape != shape):
        raise ValueError(f"expected a contiguous {dtype} {shape}, got {tensor.dtype} {tuple(tensor.shape)}")
    return tensor.data_ptr()


def optional_address(tensor: Tensor | None, length: int) -> int:
    return 0 if tensor is None else address_of(tensor, float32, length)


def paging_arguments(paging: Paging, tokens: int) -> tuple[int, ...]:
    sequences = paging.sequence_ids.shape[0]
    return (
        sequences,
        address_of(paging.starts, int32, sequences + 1),
        address_of(paging.positions, int32, tokens),
        address_of(paging.sequence_ids, int32),
        address_of(paging.tables[0], int32),
        paging.tables.stride(0),
    )
