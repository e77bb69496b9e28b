"""The operations on several residual streams for CPUs. Their C++ is in `native/sparse/streams.cpp`."""

from collections.abc import Sequence

from torch import Tensor, float32, int32

from moesaic.workers.kernels import _native
from moesaic.workers.kernels.addresses import address_of, optional_address
from moesaic.workers.kernels.cpu import CpuKernels
from moesaic.workers.kernels.formats import Routing
from moesaic.workers.kernels.hyper.reference import MIXING, STREAMS, Connection, HyperOperations


def _streams_arguments(streams: Tensor) -> tuple[int, int, int]:
    tokens, _, width = streams.shape
    if width % 16:
        raise ValueError(f"streams must be a multiple of 16 wide, not {width}")
    return address_of(streams, float32, tokens, STREAMS, width), tokens, width


class Operations(HyperOperations):
    """Each method checks its tensors, and passes their addresses on."""

    _kernels: CpuKernels

    def open_streams(self, embedded: Tensor) -> Tensor:
        tokens, width = embedded.shape
        streams = self._kernels.empty(tokens, STREAMS, width, dtype=float32)
        _native.sparse.open_streams(
            self._kernels.native, address_of(embedded, float32), tokens, width, streams.data_ptr()
        )
        return streams

    def read_streams(self, streams: Tensor, connection: Connection) -> tuple[Tensor, Tensor | None]:
        kernels = self._kernels
        tokens, _, width = streams.shape
        writes_back = len(connection.matrix) > STREAMS
        outputs = STREAMS + MIXING if writes_back else STREAMS
        sums = kernels.empty(tokens, outputs + 1, dtype=float32)
        mixing = kernels.empty(tokens, MIXING, dtype=float32) if writes_back else None
        rows = kernels.new_rows(tokens, width)
        _native.sparse.read_streams(
            kernels.native,
            *_streams_arguments(streams),
            address_of(connection.matrix, float32, outputs, STREAMS * width),
            outputs,
            address_of(connection.scales, float32, outputs),
            address_of(connection.biases, float32, outputs),
            address_of(connection.norm, float32, width),
            connection.norm_eps,
            connection.eps,
            connection.rounds,
            sums.data_ptr(),
            0 if mixing is None else mixing.data_ptr(),
            rows.data_ptr(),
        )
        return rows, mixing

    def write_streams(self, streams: Tensor, mixing: Tensor, results: Sequence[Tensor]) -> None:
        tokens, _, width = streams.shape
        addresses = [address_of(result, float32, tokens, width) for result in results]
        _native.sparse.write_streams(
            self._kernels.native,
            *_streams_arguments(streams),
            address_of(mixing, float32, tokens, MIXING),
            *addresses,
            *[0] * (2 - len(addresses)),
        )

    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None, table: Tensor | None, token_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        ids, weights = (self._kernels.empty(tokens, routing.top_k, dtype=dtype) for dtype in (int32, float32))
        _native.sparse.route(
            self._kernels.native,
            address_of(logits, float32),
            tokens,
            experts,
            routing.top_k,
            routing.scale,
            optional_address(bias, experts),
            0 if table is None else address_of(table, int32, len(table), 2, routing.top_k),
            0 if table is None else address_of(token_ids, int32, tokens),
            ids.data_ptr(),
            weights.data_ptr(),
        )
        return ids, weights
