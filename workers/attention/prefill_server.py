"""A prefill worker's side of an order."""

import queue
import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial

from moesaic.protos.admin_pb2 import PrefillStatus
from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, cache_owner, extend_block_keys
from moesaic.protos.worker_pb2 import Command, ItemBytes, PrefillRequest, Report
from moesaic.workers.attention.cache.items import Lack
from moesaic.workers.attention.cache.manager import CacheManager, Reservation
from moesaic.workers.attention.engine import Engine
from moesaic.workers.attention.kv_tiers.siblings import in_messages
from moesaic.workers.attention.kv_tiers.tiers import KvTiers
from moesaic.workers.attention.session import Session

MAX_ORDERS = 256  # that a worker has open at once. An attention worker computes any further prompt itself.


@dataclass(eq=False)
class _Order:
    session: Session
    keys: list[bytes]
    pinned: Reservation | None = None


class PrefillServer:
    """Runs each order as a job of the engine's, and sends its blocks as they appear in the prefix cache."""

    def __init__(self, engine: Engine, cache: CacheManager, tiers: KvTiers, heartbeat_s: float) -> None:
        self.counts = PrefillStatus()
        self._engine = engine
        self._cache = cache
        self._tiers = tiers
        self._heartbeat_s = heartbeat_s
        self._places = threading.Semaphore(MAX_ORDERS)
        self._computing: set[_Order] = set()  # it belongs to the engine's thread

    def after_step(self, seconds: float) -> None:
        """Pin the blocks of the jobs that have just ended, or the next job could evict them before they are sent."""
        self.counts.busy_s += seconds
        for order in [own for own in self._computing if not own.session.sequences]:
            self._computing.remove(order)
            order.pinned = self._cache.pin(self._cache.longest_hit(order.keys))

    def serve(self, request: PrefillRequest) -> Generator[ItemBytes, None, None]:
        """Compute an order and yield its items, on the caller's thread. Closing the generator cancels the job."""
        if request.namespace != self._tiers.namespace or not self._places.acquire(blocking=False):
            return
        job = request.job
        keys = extend_block_keys([], job.prompt, cache_owner(job.tenant, job.cache_salt), job.images)
        order = _Order(self._engine.open(is_paced=False), keys)
        try:
            self._engine.submit(order.session, Command(start=job))
            self._engine.post(partial(self._computing.add, order))
            yield from self._send(order.session, Lack(keys, request.usable, request.shared))
        finally:
            self._engine.leave(order.session)
            self._engine.post(partial(self._release, order))
            self._places.release()

    def _send(self, session: Session, lack: Lack) -> Iterator[ItemBytes]:
        memory = self._tiers.memory
        buffer = memory.new_buffer()
        has_ended = False
        items = lack.items(self._cache.layout, len(lack.keys))
        for item in items:
            while not memory.read(item, buffer):
                if has_ended:
                    return
                yield ItemBytes()
                has_ended = self._await_step(session)
            if item is items[-1]:  # now, since the caller hangs up once it has this one
                self._engine.post(partial(self._count, (len(lack.keys) - lack.usable) * BLOCK_TOKENS))
            yield from in_messages(buffer[: memory.item_bytes[item.pool]])

    def _await_step(self, session: Session) -> bool:
        """Wait for a step, or until a heartbeat is due. Returns whether the job has ended."""
        try:
            report: Report = session.reports.get(timeout=self._heartbeat_s)
        except queue.Empty:
            return bool(self._engine.failure)
        return bool(report.failure or report.stranded or any(own.finish_reason or own.error for own in report.progress))

    def _count(self, tokens: int) -> None:
        self.counts.delivered_tokens += tokens

    def _release(self, order: _Order) -> None:
        self._computing.discard(order)
        if order.pinned:
            self._cache.settle(order.pinned, {})
