"""A worker's KV tiers, put together."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from hashlib import blake2b
from pathlib import Path

from torch import Tensor

from moesaic.protos.admin_pb2 import KvTierStatus
from moesaic.protos.contracts.settings import AttentionSettings
from moesaic.protos.process.logs import log_warning
from moesaic.workers.attention.kv_tiers.block_memory import BlockMemory
from moesaic.workers.attention.kv_tiers.fetcher import Fetcher
from moesaic.workers.attention.kv_tiers.file_store import FOLDER, FileStore
from moesaic.workers.attention.kv_tiers.headroom import Headroom
from moesaic.workers.attention.kv_tiers.janitor import keep_while_open
from moesaic.workers.attention.kv_tiers.saver import Saver
from moesaic.workers.attention.kv_tiers.siblings import Lender, Sibling
from moesaic.workers.attention.kv_tiers.sources import LocalSource, Tier
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.experts.disk_cache.folder import open_own
from moesaic.workers.kernels.memory import CPU
from moesaic.workers.models.checkpoint.digests import cache_folder

logger = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")
_SHARED_MEMORY_SHARE = 0.5  # the links between workers on one node need it too


class KvTiers:
    """Saves the worker's blocks, fetches prefixes for its scheduler, and lends them to its siblings."""

    def __init__(
        self,
        settings: AttentionSettings,
        scheduler: Scheduler,
        tensors: Sequence[Sequence[Tensor]],
        identity: object,
        secret: str,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        """`identity` has all that decides a block's bits, apart from its tenant and its tokens."""
        self._scheduler = scheduler
        self._cache = cache = scheduler.cache
        self.memory = memory = BlockMemory(tensors, cache.pools)
        shapes = [[(len(tensor), tensor.shape[2]) for tensor in own] for own in tensors]
        self.namespace = namespace = blake2b(repr((identity, shapes)).encode(), digest_size=32).digest()
        self._held = contextlib.ExitStack()
        places = {}
        if settings.kv_dram_bytes and (place := self._open_dram(settings.kv_dram_bytes)):
            places["dram"] = place
        if settings.kv_disk_bytes:
            places["ssd"] = settings.kv_disk_path or cache_folder() / "kv", settings.kv_disk_bytes
        stores = {name: FileStore(*place, namespace, memory.item_bytes) for name, place in places.items()}
        self._savers = {name: Saver(memory, store) for name, store in stores.items()}
        self._sources = {name: LocalSource([store], cache.layout) for name, store in stores.items()}
        self._siblings = Tier()
        self._fetcher = Fetcher(
            scheduler,
            memory,
            list(self._sources.values()),
            lambda address: Sibling(address, secret, namespace, memory.item_bytes, self._siblings),
            post,
        )
        self._headroom = Headroom(tensors[0], cache.pools[0]) if settings.may_fetch and memory.device == CPU else None
        self.lender = Lender(LocalSource([memory, *stores.values()], cache.layout), memory, namespace)
        scheduler.fetchers.append(self._fetcher)
        if stores:
            cache.note_used_items()

    def after_step(self, tokens: int, seconds: float) -> None:
        self._fetcher.note_step(tokens, seconds)
        if self._headroom:
            self._headroom.note_step(is_idle=self._scheduler.is_empty)
        if self._savers and (items := self._cache.take_used_items()):
            for saver in self._savers.values():
                saver.save(items)

    def measure(self) -> dict[str, KvTierStatus]:
        statuses = {"sibling": _status(self._siblings)}
        statuses["sibling"].written_bytes = self.lender.sent_bytes
        for name, saver in self._savers.items():
            status = statuses[name] = _status(self._sources[name].tier)
            status.budget_bytes = saver.store.ledger.budget_bytes
            status.resident_bytes = saver.store.ledger.used_bytes
            status.queued_blocks = saver.queued
            status.written_bytes = saver.written_bytes
            status.damaged_blocks = saver.store.damaged
            status.fault = saver.fault
        return statuses

    def close(self) -> None:
        if self._headroom:
            self._headroom.close()
        for saver in self._savers.values():
            saver.close()
        self._held.close()

    def _open_dram(self, budget_bytes: int) -> tuple[Path, int] | None:
        path = SHARED_MEMORY / f"moesaic-kv-{os.geteuid()}"
        try:
            path.mkdir(mode=0o700, exist_ok=True)
            folder = open_own(path)
            self._held.callback(os.close, folder)
            keep_while_open(folder, path / FOLDER)
        except OSError as error:
            log_warning(logger, "there is no KV tier in DRAM", reason=f"cannot use {path}: {error.strerror}")
            return None
        shared = os.fstatvfs(folder)
        return path, min(budget_bytes, int(_SHARED_MEMORY_SHARE * shared.f_blocks * shared.f_frsize))


def _status(tier: Tier) -> KvTierStatus:
    return KvTierStatus(hit_tokens=tier.hit_tokens, read_bytes=tier.read_bytes)
