"""Keeping track of the experts that are being loaded into a tier."""

import contextlib
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.protos.errors import CheckpointError
from moesaic.workers.experts.store.eviction import ExpertKey
from moesaic.workers.experts.store.loader import Load, Loader
from moesaic.workers.experts.store.tier import Tier


@dataclass
class Transfer:
    """The load of one expert."""

    future: Load
    source: int  # the first tier that held the expert, or the number of tiers for the SSD
    calls_left: int = 0  # for how many more calls a prefetch keeps its slots while it waits for its layer

    @property
    def has_failed(self) -> bool:
        return self.future.done() and not self.future.cancelled() and self.future.exception() is not None


class Transfers:
    """The loads in progress. Each pins its expert in its source and in every faster tier, from `start` until `end`.

    Only the thread that computes may use this object. The loader's threads do nothing but move bytes.
    """

    def __init__(self, tiers: Sequence[Tier], loader: Loader) -> None:
        self.loads: dict[ExpertKey, Transfer] = {}
        self.statuses = [*(tier.status for tier in tiers), TierStatus()]
        self.groups = list(zip(*(tier.groups for tier in tiers), strict=True))  # by layer
        self._loader = loader

    def start(self, key: ExpertKey, target: int = 0) -> Transfer | None:
        """Start to bring an expert into the tier `target`, unless some tier on the way has no slot to spare."""
        groups = self.groups[key[0]]
        source = next((index for index, group in enumerate(groups) if key in group), len(groups))
        if not all(group.can_claim() for group in groups[target:source]):
            return None
        blobs = [group.slots[group.claim(key)] for group in groups[target:source]]
        blobs += [group.slots[group.pin(key)] for group in groups[source : source + 1]]
        self.loads[key] = load = Transfer(self._loader.submit(key if source == len(groups) else None, blobs), source)
        return load

    def end(self, key: ExpertKey, target: int = 0) -> None:
        """Wait for a load and unpin its expert. If it was cancelled or has failed, its slots are emptied."""
        load = self.loads.pop(key)
        groups = self.groups[key[0]]
        error = None if load.future.cancelled() else load.future.exception()
        has_succeeded = not load.future.cancelled() and not error
        for index, group in enumerate(groups[target : load.source + 1], target):
            if has_succeeded or index == load.source:
                group.unpin(key)
            else:
                group.discard(key)
        if error:
            raise error
        if has_succeeded:
            self.statuses[load.source].read_bytes += load.future.result()

    def abandon(self, key: ExpertKey) -> None:
        """End a load that no call needs, and ignore its failure."""
        self.loads[key].future.cancel()
        with contextlib.suppress(CheckpointError):
            self.end(key)

    def await_next(self, keys: Collection[ExpertKey]) -> None:
        """Wait for the load that should end first, which is the oldest of those from the fastest tier."""
        loads = [load for key, load in self.loads.items() if key in keys]
        started_s = time.perf_counter()
        min(loads, key=lambda load: load.source).future.exception()
        self.statuses[max(load.source for load in loads)].stall_s += time.perf_counter() - started_s
