"""The compact format, for slow networks. Rows are sent as int8, and a worker answers each with one summed row.

It gives up exactness: the sums depend on which worker holds which expert.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from moesaic.workers.exchange.protocol.payloads import SCALE_GROUP

_INT8_MAX = 127


def quantize(rows: Tensor, scales: Tensor, values: Tensor) -> None:
    groups = pad(rows.float(), (0, -rows.shape[1] % SCALE_GROUP)).view(values.shape)
    scales.copy_(groups.abs().amax(2, keepdim=True).clamp_(min=1e-30) / _INT8_MAX)
    values.copy_((groups / scales).round_())


def dequantize(scales: Tensor, values: Tensor, like: Tensor) -> Tensor:
    return (values * scales).flatten(1)[:, : like.shape[1]].to(like.dtype).contiguous()


def sum_outputs(outputs: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """For each row, the weighted sum of its outputs. `outputs` has a row for each id that is not negative."""
    served = expert_ids >= 0
    spread = torch.zeros(*served.shape, outputs.shape[1], dtype=outputs.dtype, device=outputs.device)
    spread[served] = outputs
    return (spread * weights[:, :, None]).sum(1)
