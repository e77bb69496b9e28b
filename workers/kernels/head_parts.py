"""Some of a grouped-query attention's heads, as a cache of their own. Nothing is copied but the block tables."""

from dataclasses import replace

import torch
from torch import Tensor

from moesaic.workers.kernels.interface import Paging


def part_of_blocks(paging: Paging, cache: Tensor, part: int, parts: int) -> tuple[Paging, Tensor]:
    """As `Kernels.some_heads`, for blocks that have one KV head after the other. Each block becomes `parts` blocks."""
    key = part_of_blocks, part, parts
    if key not in paging.derived:
        tables = paging.tables.index_select(0, paging.sequence_ids) * parts + part
        sequence_ids = torch.arange(len(tables), dtype=torch.int32, device=tables.device)
        paging.derived[key] = replace(paging, sequence_ids=sequence_ids, tables=tables, derived={})
    return paging.derived[key], cache.view(len(cache) * parts, -1, *cache.shape[2:])
