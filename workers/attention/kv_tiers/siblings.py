"""Both ends of a pull, in which one attention worker gets a prefix from another."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import grpc

from moesaic.protos.process.network import CHANNEL_OPTIONS, SECRET_KEY
from moesaic.protos.worker_pb2 import CacheItem, ItemBytes, Offer, OfferRequest, PullRequest
from moesaic.protos.worker_pb2_grpc import AttentionWorkerStub
from moesaic.workers.attention.cache.items import Item, Lack
from moesaic.workers.attention.kv_tiers.block_memory import BlockMemory
from moesaic.workers.attention.kv_tiers.sources import Source, Tier

MAX_PULLS = 24  # that a worker serves at once
_PIECE_BYTES = 1 << 20
_LONGEST_PULL_S = 120.0  # it frees the lender's thread if the other worker freezes


class Sibling:
    """Another attention worker as a `Source`, for one fetch."""

    def __init__(self, address: str, secret: str, namespace: bytes, item_bytes: Sequence[int], tier: Tier) -> None:
        self.tier = tier
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = AttentionWorkerStub(self._channel)
        self._metadata = [(SECRET_KEY, secret)]
        self._namespace = namespace
        self._item_bytes = item_bytes

    def offer(self, lack: Lack, timeout_s: float = _LONGEST_PULL_S) -> int:
        request = OfferRequest(namespace=self._namespace, keys=lack.keys, usable=lack.usable, shared=lack.shared)
        with contextlib.suppress(grpc.RpcError, ValueError):  # the latter means that the channel is closed
            return min(int(self._stub.MakeOffer(request, timeout_s, self._metadata).blocks), len(lack.keys))
        return lack.usable

    def read(self, items: Sequence[Item], buffer: memoryview) -> Iterator[Item]:
        request = PullRequest(namespace=self._namespace, items=[CacheItem(pool=pool, key=key) for pool, key in items])
        return self._receive(lambda: self._stub.Pull(request, _LONGEST_PULL_S, self._metadata), items, buffer)

    def close(self) -> None:
        self._channel.close()

    def _receive(
        self, call: Callable[[], Iterator[ItemBytes]], items: Sequence[Item], buffer: memoryview
    ) -> Iterator[Item]:
        with contextlib.suppress(grpc.RpcError, ValueError, StopIteration):
            pieces = call()
            for item in items:
                for part in _pieces(buffer[: self._item_bytes[item.pool]]):
                    part[:] = next(pieces).data  # which raises unless the sizes agree
                yield item


class Lender:
    """Answers siblings from this worker's cache and tiers. One with other weights or kernels is offered nothing."""

    def __init__(self, source: Source, memory: BlockMemory, namespace: bytes) -> None:
        self.sent_bytes = 0
        self._source = source
        self._memory = memory
        self._namespace = namespace
        self._pulls = threading.Semaphore(MAX_PULLS)

    def offer(self, request: OfferRequest) -> Offer:
        with self._serving(request.namespace) as may_serve:
            lack = Lack(list(request.keys), request.usable, request.shared)
            return Offer(blocks=self._source.offer(lack) if may_serve else 0)

    def send(self, request: PullRequest) -> Iterator[ItemBytes]:
        with self._serving(request.namespace) as may_serve:
            items = [Item(own.pool, own.key) for own in request.items if may_serve]
            buffer = self._memory.new_buffer()
            for item in self._source.read(items, buffer):
                self.sent_bytes += self._memory.item_bytes[item.pool]
                yield from in_messages(buffer[: self._memory.item_bytes[item.pool]])

    @contextlib.contextmanager
    def _serving(self, namespace: bytes) -> Iterator[bool]:
        may_serve = namespace == self._namespace and self._pulls.acquire(blocking=False)
        try:
            yield may_serve
        finally:
            if may_serve:
                self._pulls.release()


def in_messages(item: memoryview) -> Iterator[ItemBytes]:
    return (ItemBytes(data=bytes(part)) for part in _pieces(item))


def _pieces(item: memoryview) -> Iterator[memoryview]:
    return (item[start : start + _PIECE_BYTES] for start in range(0, len(item), _PIECE_BYTES))
