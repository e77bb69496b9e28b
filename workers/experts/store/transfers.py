"""Keeping track of the experts that are being loaded into a tier."""

import contextlib
import time
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.protos.errors import CheckpointError
from moesaic.workers.experts.store.eviction import ExpertKey
from moesaic.workers.experts.store.loader import Loader
from moesaic.workers.experts.store.tier import Tier
from moesaic.workers.models.model import Model


@dataclass
class Transfer:
    """The load of one expert."""

    future: Future[None]
    source: int  # the first tier that held the expert, or the number of tiers for the SSD
    calls_left: int = 0  # for how many more calls a prefetch keeps its slots while it waits for its layer

    @property
    def has_failed(self) -> bool:
        return self.future.done() and not self.future.cancelled() and self.future.exception() is not None


class Transfers:
    """The loads in progress. Each pins its expert in its source and in every faster tier, from `start` until `end`.

    Only the thread that computes may use this object. The loader's threads do nothing but move bytes.
    """

    def __init__(self, model: Model, tiers: Sequence[Tier], loader: Loader) -> None:
        self.loads: dict[ExpertKey, Transfer] = {}
        self.statuses = [*(tier.status for tier in tiers), TierStatus()]
        self._layers = model.weights.moe_layers
        self.groups = [[tier.groups[layer] for tier in tiers] for layer in range(len(self._layers))]  # by layer
        self._loader = loader

    def start(self, key: ExpertKey, target: int = 0) -> Transfer | None:
        """Start to bring an expert into the tier `target`, unless some tier on the way has no slot to spare."""
        groups = self.groups[key[0]]
        source = next((index for index, group in enumerate(groups) if key in group), len(groups))
        if not all(group.can_claim() for group in groups[target:source]):
            return None
        blobs = [group.blobs[group.claim(key)] for group in groups[target:source]]
        blobs += [group.blobs[group.pin(key)] for group in groups[source : source + 1]]
        weights = self._layers[key[0]].experts[key[1]] if source == len(groups) else None
        self.loads[key] = load = Transfer(self._loader.submit(weights, blobs), source)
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
            stored_bytes = sum(extent.nbytes for extent in self._layers[key[0]].experts[key[1]].extents)
            is_stored = load.source == len(groups)
            self.statuses[load.source].read_bytes += stored_bytes if is_stored else groups[load.source].blobs.shape[1]

    def abandon(self, key: ExpertKey) -> None:
        """End a load that no call needs, and ignore its failure."""
        self.loads[key].future.cancel()
        with contextlib.suppress(CheckpointError):
            self.end(key)

    def await_any(self, keys: Collection[ExpertKey]) -> None:
        started_s = time.perf_counter()
        wait([self.loads[key].future for key in keys], return_when=FIRST_COMPLETED)
        self.statuses[max(self.loads[key].source for key in keys)].stall_s += time.perf_counter() - started_s
