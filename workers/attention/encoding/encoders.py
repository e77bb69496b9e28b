"""An attention worker's calls to the encoder pool. A call that loses its worker is made again at another."""

import hashlib
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping

import grpc

from moesaic.protos.errors import InvalidRequestError, MoesaicError, UnavailableError
from moesaic.protos.process.network import OWN_CONNECTION_OPTIONS, SECRET_KEY, Address
from moesaic.protos.process.silence import SilenceTimer
from moesaic.protos.worker_pb2 import EncodeRequest
from moesaic.protos.worker_pb2_grpc import EncoderWorkerStub

_MOST_OPEN = 2  # calls at each encoder worker. The others wait here, so that a new worker takes its part at once.
_POLL_S = 0.05
_REST_S = 1.0  # before a worker that has failed a call gets another
_FATAL_CALLS = 3  # an image is refused once so many workers have died while they encoded it


class _LostError(Exception):
    """A call has ended without its rows."""

    def __init__(self, reason: str, was_fatal: bool) -> None:
        super().__init__(reason)
        self.was_fatal = was_fatal


class Encoders:
    """The encoder workers that the controller has listed. Any thread may call the methods."""

    def __init__(self, secret: str, peer_timeout_s: float, recovery_timeout_s: float) -> None:
        self._metadata = ((SECRET_KEY, secret),)
        self._peer_timeout_s = peer_timeout_s
        self._recovery_timeout_s = recovery_timeout_s
        self._changed = threading.Condition()
        self._addresses: list[Address] = []
        self._open: Counter[Address] = Counter()
        self._rests_until_s: dict[Address, float] = {}
        self._line: deque[object] = deque()  # of the calls that wait for a worker
        self._heard_s = 0.0  # when any encoder worker last sent anything
        self._last_loss = "none is in service"

    def use(self, addresses: Mapping[str, Address]) -> None:
        """Send later calls to these workers. Calls that are open at others go on."""
        with self._changed:
            self._addresses = list(addresses.values())
            self._rests_until_s = {own: self._rests_until_s.get(own, 0.0) for own in self._addresses}
            self._changed.notify_all()

    def encode(self, request: EncodeRequest, cancelled: threading.Event) -> bytearray:
        """The image's rows. Raises `MoesaicError` if there will be none, as it also does once `cancelled` is set."""
        started_s = time.monotonic()
        fatal: set[Address] = set()
        while len(fatal) < _FATAL_CALLS:
            address = self._take_turn(request.image.digest, started_s, cancelled)
            try:
                return self._call(address, request, cancelled)
            except _LostError as loss:
                if not cancelled.is_set():
                    self._rests_until_s[address] = time.monotonic() + _REST_S
                    self._last_loss = f"the one at {address} was lost: {loss}"
                if loss.was_fatal:
                    fatal.add(address)
            finally:
                with self._changed:
                    self._open -= Counter([address])
                    self._changed.notify_all()
        raise MoesaicError(f"an image of this request has ended {_FATAL_CALLS} encoder workers in a row")

    def _take_turn(self, digest: bytes, started_s: float, cancelled: threading.Event) -> Address:
        ticket = object()
        with self._changed:
            self._line.append(ticket)
            try:
                while not cancelled.is_set():
                    if self._line[0] is ticket and (address := self._choose(digest)):
                        self._open[address] += 1
                        return address
                    if time.monotonic() > max(started_s, self._heard_s) + self._recovery_timeout_s:
                        break
                    self._changed.wait(_POLL_S)
            finally:
                self._line.remove(ticket)
                self._changed.notify_all()
        raise UnavailableError(f"no encoder worker answered within {self._recovery_timeout_s:g} s: {self._last_loss}")

    def _choose(self, digest: bytes) -> Address | None:
        """The least busy worker. Among equals, an image always goes to the same one, which may have it in its cache."""
        now_s = time.monotonic()
        free = [own for own in self._addresses if self._open[own] < _MOST_OPEN and self._rests_until_s[own] <= now_s]
        return min(
            free, key=lambda own: (self._open[own], hashlib.sha256(digest + str(own).encode()).digest()), default=None
        )

    def _call(self, address: Address, request: EncodeRequest, cancelled: threading.Event) -> bytearray:
        rows = bytearray()
        is_at_work = False
        silence = SilenceTimer(self._peer_timeout_s, _POLL_S)
        with grpc.insecure_channel(str(address), OWN_CONNECTION_OPTIONS) as channel:
            call = EncoderWorkerStub(channel).Encode(request, metadata=self._metadata)
            threading.Thread(target=_watch, args=(call, silence, cancelled), name="watch encoder", daemon=True).start()
            try:
                for piece in call:
                    silence.hear()
                    self._heard_s = time.monotonic()
                    is_at_work = piece.is_at_work
                    rows += piece.data
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                    raise InvalidRequestError(f"an image cannot be encoded: {error.details()}") from None
                if error.code() is grpc.StatusCode.ABORTED:
                    raise MoesaicError(f"the encoder worker failed on an image: {error.details()}") from None
                reason = f"it was silent for {silence.limit_s:g} s" if silence.has_expired else str(error.details())
                raise _LostError(reason, is_at_work and error.code() is grpc.StatusCode.UNAVAILABLE) from None
        return rows


def _watch(call: grpc.Call, silence: SilenceTimer, cancelled: threading.Event) -> None:
    """End the call if its worker is frozen or cut off, or if nobody needs it any more."""
    while call.is_active() and not silence.has_expired and not cancelled.wait(silence.tick_s):
        silence.tick()
    call.cancel()
