"""The experts that are on their way up through the tiers."""

import contextlib
import time
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.protos.errors import CheckpointError
from moesaic.workers.experts.store.eviction import Key
from moesaic.workers.experts.store.loader import Loader
from moesaic.workers.experts.store.tier import Pool, Tier
from moesaic.workers.models.model import Model


@dataclass
class Transfer:
    future: Future[None]
    source: int  # the first tier that held the expert, or the number of tiers for the SSD
    expected_for: int = 0  # how many more calls a prefetch keeps its slots while it waits for its layer

    @property
    def has_failed(self) -> bool:
        return self.future.done() and not self.future.cancelled() and self.future.exception() is not None


class Transfers:
    """A load pins its expert in its source and in every tier above that, from `start` until `end`.

    It belongs to the thread that computes: the loader's threads only move bytes.
    """

    def __init__(self, model: Model, tiers: Sequence[Tier], loader: Loader) -> None:
        self.loads: dict[Key, Transfer] = {}
        self.statuses = [*(tier.status for tier in tiers), TierStatus()]
        self._layers = model.weights.moe_layers
        self._pools = [[tier.pools[layer] for tier in tiers] for layer in range(len(self._layers))]
        self._loader = loader

    def pools(self, layer: int) -> list[Pool]:
        return self._pools[layer]

    def start(self, key: Key, target: int = 0) -> Transfer | None:
        """Start to bring an expert into the tier `target`, unless some tier on the way has no slot to spare."""
        pools = self._pools[key[0]]
        source = next((index for index, pool in enumerate(pools) if key in pool.slots), len(pools))
        if not all(pool.slots.can_claim() for pool in pools[target:source]):
            return None
        blobs = [pool.blobs[pool.slots.claim(key)] for pool in pools[target:source]]
        blobs += [pool.blobs[pool.slots.pin(key)] for pool in pools[source : source + 1]]
        weights = self._layers[key[0]].experts[key[1]] if source == len(pools) else None
        self.loads[key] = load = Transfer(self._loader.submit(weights, blobs), source)
        return load

    def end(self, key: Key, target: int = 0) -> None:
        """Wait for a load and unpin its expert. If it was cancelled or has failed, its slots are emptied."""
        load, pools = self.loads.pop(key), self._pools[key[0]]
        error = None if load.future.cancelled() else load.future.exception()
        is_whole = not load.future.cancelled() and not error
        for index, pool in enumerate(pools[target : load.source + 1], target):
            (pool.slots.unpin if is_whole or index == load.source else pool.slots.discard)(key)
        if error:
            raise error
        if is_whole:
            stored_bytes = sum(extent.nbytes for extent in self._layers[key[0]].experts[key[1]].extents)
            is_stored = load.source == len(pools)
            self.statuses[load.source].read_bytes += stored_bytes if is_stored else pools[load.source].blobs.shape[1]

    def abandon(self, key: Key) -> None:
        """End a load that nobody needs, so that its failure matters to nobody."""
        self.loads[key].future.cancel()
        with contextlib.suppress(CheckpointError):
            self.end(key)

    def await_any(self, keys: Collection[Key]) -> None:
        started_s = time.perf_counter()
        wait([self.loads[key].future for key in keys], return_when=FIRST_COMPLETED)
        self.statuses[max(self.loads[key].source for key in keys)].stall_s += time.perf_counter() - started_s
