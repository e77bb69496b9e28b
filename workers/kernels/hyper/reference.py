"""The operations on several residual streams in plain torch, which define them. Dimensions are as in `interface`.

The streams are [T, STREAMS, W] float32, where W is a multiple of 16.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from moesaic.workers.kernels.extensions import Extension
from moesaic.workers.kernels.formats import Routing
from moesaic.workers.kernels.reference import each_row, rms_norm

STREAMS = 4
MIXING = (1 + STREAMS) * STREAMS  # a token's numbers that say how a result and the old streams make the new ones


class Connection(NamedTuple):
    """How one part of a model reads the streams. All its tensors are float32."""

    matrix: Tensor  # [STREAMS + MIXING, STREAMS * W], or only its first STREAMS rows if the part writes nothing back
    scales: Tensor  # for each of those rows
    biases: Tensor  # likewise
    norm: Tensor  # [W]
    norm_eps: float
    eps: float
    rounds: int  # of Sinkhorn's iteration


class HyperOperations(Extension):
    """Manifold-constrained hyper-connections (mHC), and routing by the root of a softplus."""

    def open_streams(self, embedded: Tensor) -> Tensor:
        """Each stream begins as a copy of the [T, W] embeddings."""
        return embedded[:, None].repeat(1, STREAMS, 1)

    def read_streams(self, streams: Tensor, connection: Connection) -> tuple[Tensor, Tensor | None]:
        """A part's input as rows, and the [T, MIXING] numbers for `write_streams`, if the matrix has rows for those.

        The matrix turns a token's normalized streams into logits. The first give each stream's share of the input,
        which then goes through the norm. The next give each stream's share of the result. The rest become a square,
        from old streams to new ones, whose rows and columns add up to about 1.
        """
        eps = connection.eps

        def weigh(row: Tensor) -> Tensor:
            logits = connection.matrix.mv(row) * torch.rsqrt(row.square().mean() + connection.norm_eps)
            reads, writes, rest = (logits * connection.scales + connection.biases).tensor_split([STREAMS, 2 * STREAMS])
            square = rest.view(-1, STREAMS).softmax(1) + eps
            for axis in [0, *[1, 0] * (connection.rounds - 1)]:
                square = square / (square.sum(axis, keepdim=True) + eps)
            return torch.cat([reads.sigmoid() + eps, 2 * writes.sigmoid(), square.flatten()])

        shares = each_row(streams.flatten(1), len(connection.matrix), weigh)
        collapsed = _weighted_sum(streams, shares[:, :STREAMS])
        rows = rms_norm(collapsed, connection.norm, connection.norm_eps).to(self._kernels.dtype)
        return rows, shares[:, STREAMS:].contiguous() if len(connection.matrix) > STREAMS else None

    def write_streams(self, streams: Tensor, mixing: Tensor, results: Sequence[Tensor]) -> None:
        """Mix the streams, in place, with each other and with the sum of one or two [T, W] float32 results."""
        sources = torch.cat([sum(results[1:], results[0])[:, None], streams], dim=1)
        for stream in range(STREAMS):
            streams[:, stream] = _weighted_sum(sources, mixing[:, stream::STREAMS])

    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None, table: Tensor | None, token_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `Kernels.gate`, with sqrt(softplus(logit)) as an expert's score, no groups, and weights always normalized.

        With a `bias`, the experts are those with the highest score plus bias. Otherwise they are `table[token id, 0]`,
        and each one's score counts `table[token id, 1]` times.
        """
        scores = each_row(logits, logits.shape[1], lambda row: softplus(row).sqrt())
        if table is None:
            assert bias is not None
            ids = (scores + bias).sort(descending=True, stable=True).indices[:, : routing.top_k]
            weights = scores.gather(1, ids)
        else:
            ids, counts = table[token_ids].long().unbind(1)
            weights = scores.gather(1, ids) * counts
        weights = each_row(weights, routing.top_k, lambda row: row / (row.sum() + 1e-20))
        return ids.int().contiguous(), weights * routing.scale


def _weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    """Of [T, n, W] by [T, n], first to last."""
    total = torch.zeros_like(rows[:, 0])
    for index in range(rows.shape[1]):
        total += rows[:, index] * weights[:, index, None]
    return total
