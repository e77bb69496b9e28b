"""A call as an expert worker's Python sees it, and the two ways to have it computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from torch import Tensor

from moesaic.workers.exchange.protocol import compact


@dataclass(slots=True)
class ExpertRows:
    """One call's arguments for `Kernels.experts`."""

    rows: Tensor
    expert_ids: Tensor
    out: Tensor
    result: tuple[int, int] | Exception | None = None  # as `Compute` returns or raises


class PassTotals(NamedTuple):
    """What the passes that ran without Python have done so far."""

    pairs: int = 0
    expert_passes: int = 0
    busy_ns: int = 0
    pass_started_ns: int = 0  # by the monotonic clock, or 0 between passes


# A function of (layer, rows, expert ids, out), like `Kernels.experts`. It may wait for other calls to merge with, and
# returns the wall-clock times at which its pass started and ended, in nanoseconds. Each link's thread calls it.
Compute: TypeAlias = Callable[[int, Tensor, Tensor, Tensor], tuple[int, int]]
# Runs some calls of one layer at once, and sets the result of each.
ComputeTogether: TypeAlias = Callable[[int, Sequence[ExpertRows]], None]


def unpack_request(request: tuple[Tensor, ...], pairs: int, reply: Tensor) -> ExpertRows:
    """A call's arguments, from the views that `request_views` gives of a request in either format."""
    _, expert_ids, *fields = request
    if len(fields) == 1:
        return ExpertRows(fields[0], expert_ids, reply)
    _, scales, values = fields
    return ExpertRows(compact.dequantize(scales, values, reply), expert_ids, reply.new_empty(pairs, reply.shape[1]))


def pack_reply(request: tuple[Tensor, ...], call: ExpertRows, reply: Tensor) -> None:
    """Sum a compact call's outputs into its reply. In the exact format, the outputs are the reply already."""
    if call.out is not reply:
        reply.copy_(compact.sum_outputs(call.out, call.expert_ids, weights=request[2]))
