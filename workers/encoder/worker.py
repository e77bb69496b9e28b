"""An encoder worker, and the gRPC server through which attention workers reach it."""

from collections.abc import Iterator
from concurrent.futures import wait
from functools import partial

import grpc
import torch

from moesaic.protos.admin_pb2 import WorkerStatus
from moesaic.protos.contracts.images import ENCODER_CACHE_BYTES, ImageSettings
from moesaic.protos.contracts.settings import STUCK_AFTER_S, WorkerInfo, WorkerSettings
from moesaic.protos.errors import InvalidRequestError, UnavailableError
from moesaic.protos.process.peer_server import PeerServer
from moesaic.protos.process.secret import check_secret
from moesaic.protos.process.silence import heartbeat_interval_s
from moesaic.protos.worker_pb2 import EncodeRequest, RowBytes
from moesaic.protos.worker_pb2_grpc import EncoderWorkerServicer, add_EncoderWorkerServicer_to_server
from moesaic.workers.device import open_served_model
from moesaic.workers.encoder.image_queue import ImageQueue
from moesaic.workers.encoder.towers import Tower

_MAX_CALLS = 64  # a further one is refused, and its caller tries again
_PIECE_BYTES = 1 << 20


class EncoderWorker(EncoderWorkerServicer):
    """Turns images into rows. It keeps nothing that another encoder worker could not compute again."""

    def __init__(self, settings: WorkerSettings, images: ImageSettings) -> None:
        """Loads the vision tower and starts to serve."""
        self._secret = settings.secret
        self._heartbeat_s = heartbeat_interval_s(settings.peer_timeout_s)
        self._queue = ImageQueue(ENCODER_CACHE_BYTES)
        dtype = getattr(torch, settings.dtype)
        self._tower = Tower(open_served_model(settings), images, dtype, settings.threads, self._queue.note_layer)
        self._server = PeerServer(partial(add_EncoderWorkerServicer_to_server, self), settings.host, _MAX_CALLS)
        self.info = WorkerInfo(self._server.address, self.measure())

    def measure(self) -> WorkerStatus:
        """The fields of the status that only the worker knows. Raises if it can serve no more."""
        if (stalled_s := self._queue.stalled_s) > STUCK_AFTER_S:
            raise UnavailableError(f"it has been stuck in one layer for {stalled_s:.0f} s")
        counts, busy_s = self._queue.measure()
        return WorkerStatus(kernels=self._tower.kernels, encoder=counts, busy_s=busy_s)

    def close(self) -> None:
        self._server.close()
        self._queue.close()

    def Encode(self, request: EncodeRequest, context: grpc.ServicerContext) -> Iterator[RowBytes]:
        check_secret(context, self._secret)
        order = self._queue.open(request, self._tower.encode)
        try:
            while not order.rows.done():
                yield RowBytes(is_at_work=order.rows.running())
                wait([order.rows], self._heartbeat_s)
            if error := order.rows.exception():
                # gRPC itself gives neither code, so they cannot be taken for a lost connection.
                is_invalid = isinstance(error, InvalidRequestError)
                context.abort(grpc.StatusCode.INVALID_ARGUMENT if is_invalid else grpc.StatusCode.ABORTED, str(error))
            rows = order.rows.result()
            for start in range(0, len(rows), _PIECE_BYTES):
                yield RowBytes(data=bytes(rows[start : start + _PIECE_BYTES]))
        finally:
            self._queue.leave(order)
