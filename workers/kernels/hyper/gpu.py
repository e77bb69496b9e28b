"""Launching the Triton kernels of hyper-connections."""

from collections.abc import Sequence

from torch import Tensor, int32

from moesaic.workers.kernels.formats import Routing
from moesaic.workers.kernels.gpu.kernels import TritonKernels
from moesaic.workers.kernels.gpu.launching import UNFUSED, divide_up, padded
from moesaic.workers.kernels.hyper import triton_kernels
from moesaic.workers.kernels.hyper.reference import MIXING, STREAMS, Connection, HyperOperations

_TILE_TOKENS = 16
_PART = 256  # the sums over a token's streams are cut after so many terms, so that even one token has many programs
_DEPTH = 32  # it divides the length of the streams
_WRITTEN_COLUMNS = 512


class Operations(HyperOperations):
    """In Triton, but for `open_streams`, which is only a copy."""

    _kernels: TritonKernels

    def read_streams(self, streams: Tensor, connection: Connection) -> tuple[Tensor, Tensor | None]:
        tokens, _, width = streams.shape
        outputs, length = connection.matrix.shape
        parts = divide_up(length, _PART)
        sums = streams.new_empty((tokens, parts, triton_kernels.SUMS.value))
        triton_kernels.project_streams[divide_up(tokens, _TILE_TOKENS), parts](
            streams, connection.matrix, sums, tokens, outputs, length, _TILE_TOKENS, _PART, _DEPTH, **UNFUSED
        )
        mixing = streams.new_empty((tokens, MIXING)) if outputs > STREAMS else None
        rows = self._kernels.new_rows(tokens, width)
        triton_kernels.read_streams[tokens, 1 if mixing is None else 2](
            *(streams, sums, connection.scales, connection.biases, connection.norm, mixing, rows),
            *(connection.norm_eps, connection.eps, connection.rounds),
            *(outputs, parts, padded(parts), width, padded(width)),
            num_warps=8,
            **UNFUSED,
        )
        return rows, mixing

    def write_streams(self, streams: Tensor, mixing: Tensor, results: Sequence[Tensor]) -> None:
        tokens, _, width = streams.shape
        first, second = results if len(results) > 1 else (results[0], None)
        triton_kernels.write_streams[tokens, divide_up(width, _WRITTEN_COLUMNS)](
            streams, mixing, first, second, width, _WRITTEN_COLUMNS, **UNFUSED
        )

    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None, table: Tensor | None, token_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        weights = logits.new_empty((tokens, routing.top_k))
        ids = logits.new_empty(weights.shape, dtype=int32)
        triton_kernels.route_by_roots[(tokens,)](
            *(logits, bias, table, None if table is None else token_ids, ids, weights),
            *(experts, padded(experts), routing.top_k, padded(routing.top_k), routing.scale),
            num_warps=1,
            **UNFUSED,
        )
        return ids, weights
