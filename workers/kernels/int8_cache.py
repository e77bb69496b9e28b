"""The int8 KV cache in plain torch: the definition that other kernel sets are tested against.

A token's entry has parts: each KV head's key and value, or a latent and its rotated key. A part is padded with zeros to
groups of `INT8_CACHE_GROUP` elements. A group's scale is its largest magnitude / 127, as a bfloat16, and an element's
level is the nearest multiple of that. Nothing depends on another token, so an entry has the same bits in any company.

An element is read as level * scale, which a kernel set may round to the model's dtype. Each kernel set arranges a
block's bytes in its own way.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, bfloat16, int8
from torch.nn.functional import pad

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.kernels.formats import INT8_CACHE_GROUP, int8_part_bytes

_LEAST_SCALE = 2.0**-100


def store_parts(cache: Tensor, slots: Tensor, parts: Sequence[Tensor]) -> None:
    """Each part is [T, its width], in float32."""
    padded = torch.cat([pad(part, (0, -part.shape[1] % INT8_CACHE_GROUP)) for part in parts], dim=1)
    groups = torch.unflatten(padded, 1, (-1, INT8_CACHE_GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / 127).clamp(min=_LEAST_SCALE).to(bfloat16)
    levels = (groups / scales).round().to(int8)
    cache.view(len(cache) * BLOCK_TOKENS, -1)[slots] = torch.cat([levels, scales.view(int8)], dim=2).flatten(1)


def read_parts(blocks: Tensor, widths: Sequence[int]) -> Tensor:
    """The entries of some blocks as [tokens, the parts side by side], in float32."""
    groups = blocks.view(len(blocks) * BLOCK_TOKENS, -1, int8_part_bytes(1))
    values = groups[..., :INT8_CACHE_GROUP] * groups[..., INT8_CACHE_GROUP:].contiguous().view(bfloat16).float()
    padded = torch.split(values.flatten(1), [width + -width % INT8_CACHE_GROUP for width in widths], dim=1)
    return torch.cat([part[:, :width] for part, width in zip(padded, widths, strict=True)], dim=1)
