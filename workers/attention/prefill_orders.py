"""An attention worker's orders to the prefill pool.

The job stays with this worker throughout, which treats the blocks that come as a hit in its prefix cache. So it simply
computes whatever does not come.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from moesaic.protos.admin_pb2 import KvTierStatus, PrefillStatus
from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.protos.contracts.settings import WorkerSettings
from moesaic.protos.inference_pb2 import Sampling
from moesaic.protos.process.silence import SilenceTimer
from moesaic.protos.worker_pb2 import ItemBytes, Job, PrefillRequest
from moesaic.workers.attention.cache.items import Item, Lack
from moesaic.workers.attention.cache.manager import Hit
from moesaic.workers.attention.kv_tiers.fetch import Fetch
from moesaic.workers.attention.kv_tiers.siblings import Sibling
from moesaic.workers.attention.kv_tiers.sources import Tier
from moesaic.workers.attention.kv_tiers.tiers import KvTiers
from moesaic.workers.attention.scheduling import sequence as sequences
from moesaic.workers.attention.scheduling.scheduler import UNSETTLED_TOKENS, Scheduler

_POLL_S = 0.05  # between two checks for a cancelled job
_MOST_RESERVED = 0.5  # of the cache, or a backlog in the pool would leave the running sequences no room to grow
_MOST_OPEN = 64  # orders, each of which has two threads
_ONE_TOKEN = Sampling(max_tokens=1, temperature=0, repetition_penalty=1)


class _PrefillWorker(Sibling):
    """A `Source` that offers everything, since it computes what it lacks."""

    def __init__(
        self, address: str, job: Job, secret: str, tiers: KvTiers, lack: Lack, on_sign_of_life: Callable[[], None]
    ) -> None:
        super().__init__(address, secret, tiers.namespace, tiers.memory.item_bytes, Tier())
        self._request = PrefillRequest(namespace=tiers.namespace, job=job, usable=lack.usable, shared=lack.shared)
        self._on_sign_of_life = on_sign_of_life

    def offer(self, lack: Lack, timeout_s: float = 0) -> int:
        return len(lack.keys)

    def read(self, items: Sequence[Item], buffer: memoryview) -> Iterator[Item]:
        return self._receive(self._call, items, buffer)

    def _call(self) -> Iterator[ItemBytes]:
        for piece in self._stub.Prefill(self._request, metadata=self._metadata):
            self._on_sign_of_life()
            if piece.data:
                yield piece


class PrefillOrders:
    """Sets a sequence aside while a prefill worker computes its prompt. It belongs to the engine's thread."""

    def __init__(
        self,
        scheduler: Scheduler,
        tiers: KvTiers,
        settings: WorkerSettings,
        least_tokens: int,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self.address = ""  # this worker's own, from which the prefill worker can pull what is cached here
        self.counts = PrefillStatus()
        self.received = KvTierStatus()
        self._scheduler = scheduler
        self._tiers = tiers
        self._settings = settings
        self._least_tokens = least_tokens
        self._post = post
        self._waiters: dict[Fetch, list[sequences.Sequence]] = {}
        self._parked: list[sequences.Sequence] = []  # until an order has ended

    def takes(self, sequence: sequences.Sequence, keys: list[bytes], hit: Hit) -> bool:
        """As `Fetching.takes`. It asks for a prefix at whose end the other worker keeps windows and states."""
        if not sequence.prefill or sequence.next_logits + 1 - hit.length * BLOCK_TOKENS < self._least_tokens:
            return False
        keys = keys[: max(sequence.length - UNSETTLED_TOKENS, 0) // BLOCK_TOKENS]
        if len(keys) <= hit.length:
            return False
        same = next((own for fetch, own in self._waiters.items() if fetch.lack.keys[-1] == keys[-1]), None)
        if same is not None:  # as among the answers to one prompt
            same.append(sequence)
        elif self._must_wait(keys, hit):
            self._parked.append(sequence)
        elif not self._order(sequence, keys, hit):
            return False
        self._scheduler.in_pool.add(sequence)
        return True

    def abandon(self) -> bool:
        """As `Fetching.abandon`. Its sequences order the rest of their prompt once there is room again."""
        if youngest := next(reversed(self._waiters), None):
            self._finish(youngest, may_order_again=True)
        return bool(youngest)

    def _must_wait(self, keys: list[bytes], hit: Hit) -> bool:
        """Whether the open orders take all the room that they may, or one of them brings much of this prompt too."""
        ordered = [fetch.lack.keys for fetch in self._waiters]
        is_full = sum(map(len, ordered)) + len(keys) > _MOST_RESERVED * self._scheduler.cache.capacity
        place = hit.shared + self._least_tokens // BLOCK_TOKENS
        shares_prefix = place < len(keys) and any(keys[place] in own[place : place + 1] for own in ordered)
        return bool(ordered) and (is_full or len(ordered) >= _MOST_OPEN or shares_prefix)

    def _order(self, sequence: sequences.Sequence, keys: list[bytes], hit: Hit) -> bool:
        assert sequence.prefill
        cache = self._scheduler.cache
        lack = Lack(keys, hit.length, min(hit.shared, len(keys)))
        if not (reservation := cache.reserve(hit._replace(shared=lack.shared), keys)):
            return False
        silence = SilenceTimer(self._settings.peer_timeout_s, _POLL_S)
        job = self._job(sequence, lack)
        source = _PrefillWorker(sequence.prefill.address, job, self._settings.secret, self._tiers, lack, silence.hear)
        fetch = Fetch(lack, reservation, [source], self._tiers.memory, cache.layout, token_s=1.0)
        self._waiters[fetch] = waiters = [sequence]
        self.counts.asked_tokens += (len(keys) - hit.length) * BLOCK_TOKENS
        threading.Thread(target=self._watch, args=(fetch, waiters, silence), name="watch prefill", daemon=True).start()
        return True

    def _job(self, sequence: sequences.Sequence, lack: Lack) -> Job:
        assert sequence.prefill
        length = len(lack.keys) * BLOCK_TOKENS + UNSETTLED_TOKENS
        return Job(
            prompt=sequence.tokens(0, length),
            images=[image.message for image in sequence.prompt.images if image.start < length],
            sampling=_ONE_TOKEN,
            request_id=sequence.request_id,
            tenant=sequence.tenant,
            cache_salt=sequence.prompt.cache_salt,
            share=sequence.share,
            handicap_s=sequence.due_s - time.monotonic(),
            cached_at=[self.address] if lack.usable else [],
            split=sequence.prefill.split,
        )

    def _watch(self, fetch: Fetch, waiters: list[sequences.Sequence], silence: SilenceTimer) -> None:
        while not fetch.has_ended.wait(silence.tick_s) and not silence.has_expired:
            silence.tick()
            if not any(own in self._scheduler.fetching for own in list(waiters)):
                break
        self._post(partial(self._finish, fetch))

    def _finish(self, fetch: Fetch, may_order_again: bool = False) -> None:
        if fetch not in self._waiters:  # it has been abandoned
            return
        fetch.give_up()
        cache = self._scheduler.cache
        cache.settle(fetch.reservation, fetch.filled)
        length = cache.longest_hit(fetch.lack.keys).length
        gained_tokens = max(length - fetch.lack.usable, 0) * BLOCK_TOKENS
        self.received.hit_tokens += gained_tokens
        self.received.read_bytes += sum(self._tiers.memory.item_bytes[item.pool] for item in fetch.filled)
        waiters = [own for own in self._waiters.pop(fetch) if own in self._scheduler.fetching]
        if waiters and not may_order_again and length < len(fetch.lack.keys):
            self.counts.failures += 1
        while self._parked:
            self._scheduler.end_fetch(self._parked.pop())
        for sequence in reversed(waiters):
            if not may_order_again:
                sequence.prefill = None
            sequence.pooled_tokens += gained_tokens
            self._scheduler.end_fetch(sequence)
