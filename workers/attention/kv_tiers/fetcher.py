"""Setting sequences aside while their prefixes are fetched."""

from collections.abc import Callable, Sequence
from functools import partial

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.attention.cache.items import Lack
from moesaic.workers.attention.cache.manager import Hit
from moesaic.workers.attention.kv_tiers.block_memory import BlockMemory
from moesaic.workers.attention.kv_tiers.fetch import Fetch
from moesaic.workers.attention.kv_tiers.sources import Source
from moesaic.workers.attention.scheduling import sequence as sequences
from moesaic.workers.attention.scheduling.scheduler import Scheduler

_MOST_FETCHES = 3  # for one admission. Each tier may add to what the one before had.
_QUICK_S = 0.002  # planning waits so long to hear that no tier has anything, so that a new prompt loses no step
_FIRST_TOKEN_S = {"cpu": 1e-3, "cuda": 1e-4}  # until a prefill has been timed
_LEAST_TIMED_TOKENS = 64
_SMOOTHING = 0.2


class Fetcher:
    """Decides at each admission whether to fetch first. It belongs to the engine's thread, which `post` reaches."""

    def __init__(
        self,
        scheduler: Scheduler,
        memory: BlockMemory,
        stores: Sequence[Source],
        open_sibling: Callable[[str], Source],
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self._scheduler = scheduler
        self._memory = memory
        self._stores = stores
        self._open_sibling = open_sibling
        self._post = post
        self._token_s = _FIRST_TOKEN_S[memory.device.type]
        self._waiters: dict[Fetch, list[sequences.Sequence]] = {}
        self._given_up: list[Fetch] = []  # whose threads may still hang in a source

    def note_step(self, tokens: int, seconds: float) -> None:
        if tokens >= min(_LEAST_TIMED_TOKENS, self._scheduler.max_batch_tokens):
            self._token_s += _SMOOTHING * (seconds / tokens - self._token_s)

    def takes(self, sequence: sequences.Sequence, keys: list[bytes], hit: Hit) -> bool:
        """As `Fetching.takes`."""
        if hit.length == len(keys) or sequence.fetches >= _MOST_FETCHES or not (self._stores or sequence.siblings):
            return False
        sequence.fetches += 1
        for fetch, waiters in self._waiters.items():
            if fetch.lack.keys[-1] == keys[-1]:  # as among the answers to one prompt
                waiters.append(sequence)
                return True
        self._given_up = [fetch for fetch in self._given_up if not fetch.has_ended.is_set()]
        stores = [own for own in self._stores if all(own is not fetch.source for fetch in self._given_up)]
        cache = self._scheduler.cache
        if not (stores or sequence.siblings) or not (reservation := cache.reserve(hit, keys)):
            return False
        sources = [*stores, *map(self._open_sibling, sequence.siblings)]
        lack = Lack(keys, hit.length, hit.shared)
        fetch = Fetch(lack, reservation, sources, self._memory, cache.layout, self._token_s)
        is_disk_keeping_up = all(own.has_chosen.is_set() for own in self._waiters)
        if is_disk_keeping_up and not sequence.siblings and fetch.has_chosen.wait(_QUICK_S) and fetch.has_found_nothing:
            cache.settle(reservation, {})
            return False
        backlog_s = sum(own.lacking_s for own in self._waiters)
        self._waiters[fetch] = [sequence]
        fetch.watch(backlog_s, partial(self._post, partial(self._finish, fetch)))
        return True

    def abandon(self) -> bool:
        """As `Fetching.abandon`."""
        if youngest := next(reversed(self._waiters), None):
            self._finish(youngest)
        return bool(youngest)

    def _finish(self, fetch: Fetch) -> None:
        if fetch not in self._waiters:  # it has been abandoned
            return
        fetch.give_up()
        if not fetch.has_ended.is_set():
            self._given_up.append(fetch)
        cache = self._scheduler.cache
        cache.settle(fetch.reservation, fetch.filled)
        gained = max(cache.longest_hit(fetch.lack.keys).length - fetch.lack.usable, 0) if fetch.filled else 0
        if fetch.source:
            fetch.source.tier.hit_tokens += gained * BLOCK_TOKENS
            fetch.source.tier.read_bytes += sum(self._memory.item_bytes[item.pool] for item in fetch.filled)
        waiters = self._waiters.pop(fetch)
        if not (gained and fetch.has_ended.is_set()):
            for sequence in waiters:
                sequence.fetches = _MOST_FETCHES
        for sequence in reversed(waiters):
            self._scheduler.end_fetch(sequence)
