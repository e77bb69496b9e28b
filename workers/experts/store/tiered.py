"""The store for experts that do not all fit in memory."""

from collections import Counter, deque
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.protos.process.silence import note_progress
from moesaic.workers.experts.disk_cache.cache import open_disk_cache
from moesaic.workers.experts.store.eviction import ExpertKey, most_popular_first, update_scores
from moesaic.workers.experts.store.loader import Loader, count_readers, reader_bytes
from moesaic.workers.experts.store.popularity_file import PopularityFile
from moesaic.workers.experts.store.prefetch import ExpertPredictor
from moesaic.workers.experts.store.tier import Budget, LayerMemory, Tier
from moesaic.workers.experts.store.transfers import Transfers
from moesaic.workers.kernels.interface import LATER, ExpertTable, Kernels
from moesaic.workers.kernels.memory import upload
from moesaic.workers.models.model import Model

_MAX_LOADS = 8  # in progress at once for one call; as many prefetches may run beside them
# A prefetch is kept for this many calls. Other callers may come before its layer, and that layer may never come here.
_PREFETCH_CALLS = 5
_SURE_CHOICES = 2  # a token's first choices are always worth a prefetch, even if it makes no others
_BUSY_PREFETCHES = 2  # so many keep the disk busy until the next layer's experts are known


class TieredExperts:
    """A store that caches experts in tiers. Kernels compute in the first, and the last is filled from disk.

    A call first computes the experts that are loaded, and then the others as they arrive. The order changes no bit of
    the outputs.
    """

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        held: Sequence[ExpertKey],
        budgets: Sequence[Budget],
        memories: Sequence[LayerMemory],
        preload: bool,
    ) -> None:
        """The readers' buffers count against the last budget. If there are `memories`, they become the first tier."""
        self._kernels = kernels
        self._experts = model.spec.experts
        self._budgets = budgets
        self._is_by_layer = bool(memories)
        self._formats = [layer.expert_format for layer in model.weights.moe_layers]
        sizes = [kernels.expert_bytes(form) for form in self._formats]
        self._all_bytes = sum(sizes[layer] for layer, _ in held)
        buffer_bytes = reader_bytes(model)
        readers = count_readers(budgets[-1].size_bytes, buffer_bytes)
        self._disk_cache = open_disk_cache(model, kernels, budgets[-1].disk_cache)
        self._popularity = PopularityFile(model, held)
        self._loader = Loader(model, kernels, readers, buffer_bytes, direct=True, cache=self._disk_cache)
        try:
            scores = self._popularity.scores
            self._tiers = [Tier.by_layer(budgets[0], memories, scores)] if memories else []
            budgets = [*budgets[:-1], budgets[-1]._replace(readers_bytes=readers * buffer_bytes)]
            for budget in budgets[len(self._tiers) :]:
                tier_scores = scores.copy() if self._tiers else scores
                self._tiers.append(Tier.by_format(budget, self._formats, held, kernels, tier_scores))
            self._transfers = Transfers(self._tiers, self._loader)
            self._predictor = ExpertPredictor(model, kernels)
            self._preload(most_popular_first(held, scores) if preload else [], readers)
            self.hold(held)
            self._first_scores = [tier.scores.copy() for tier in self._tiers]
        except BaseException:
            self.close()
            raise

    def run(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> int:
        guess = self._predictor.guess(layer, rows)
        counts = self._count(expert_ids)
        if len(counts) > self._experts or counts.sum() != len(out):
            raise ValueError(f"the ids do not name {len(out)} of {self._experts} experts")
        wanted = [(layer, expert) for expert in counts.nonzero()[0].tolist()]
        self._expire_prefetches(layer, wanted)
        self._count_uses(layer, wanted, len(rows), counts / max(len(rows), 1))

        transfers = self._transfers
        slots = transfers.groups[layer][0]
        arriving = [key for key in wanted if key in transfers.loads]
        missing = deque(key for key in wanted if key not in slots)
        loaded = [key for key in wanted if key in slots and key not in transfers.loads]
        for key in loaded:
            slots.pin(key)
        try:
            while loaded or arriving or missing:
                while missing and len(arriving) < self._max_loads(layer) and transfers.start(missing[0]):
                    arriving.append(missing.popleft())
                if guess is not None and not missing:  # prefetches queue behind the loads that this call needs
                    self._prefetch(layer + 1, guess)
                    guess = None
                if not loaded:
                    self._wait_for_load(layer, arriving)
                for key in [key for key in arriving if transfers.loads[key].future.done()]:
                    arriving.remove(key)
                    transfers.end(key)
                    slots.pin(key)
                    loaded.append(key)
                if loaded:
                    self._compute(layer, loaded, rows, expert_ids, out)
                while loaded:
                    slots.unpin(loaded.pop())
        finally:
            for key in loaded:
                slots.unpin(key)
        return len(wanted)

    def hold(self, keys: Collection[ExpertKey]) -> None:
        """Any expert is loaded when a call needs it, so this only says which to prefetch, score and pack."""
        self._popularity.held = frozenset(keys)
        if self._disk_cache:
            self._disk_cache.fill(most_popular_first(keys, self._popularity.scores))

    @property
    def taken_bytes(self) -> int:
        return self._tiers[0].status.budget_bytes

    def matches(self, budgets: Sequence[Budget], all_bytes: int) -> bool:
        """Whether its tiers have the sizes that these budgets give to experts of that size."""
        if [budget.size_bytes for budget in budgets] != [budget.size_bytes for budget in self._budgets]:
            return False
        # A tier has no more slots than there were experts at its start.
        return all_bytes <= self._all_bytes or all(
            budget.size_bytes is not None and budget.size_bytes <= self._all_bytes for budget in budgets
        )

    def hand_over(self) -> list[LayerMemory]:
        """Give up the first tier's memory, unless layers share its slots. No call may run, now or later."""
        for key in list(self._transfers.loads):
            self._transfers.abandon(key)
        tier = self._tiers[0]
        return [
            LayerMemory(own.blobs, {key[1]: own.slot_of[key] for key in most_popular_first(own.slot_of, tier.scores)})
            for own in (tier.groups if self._is_by_layer else ())
        ]

    def measure(self) -> dict[str, TierStatus]:
        return {tier.name: tier.measure() for tier in self._tiers} | {"ssd": self._transfers.statuses[-1]}

    def forget_calls(self) -> None:
        """Forget the calls so far. They were a warm-up, and say nothing about which experts are popular."""
        for tier, scores in zip(self._tiers, self._first_scores, strict=True):
            tier.scores[:] = scores
        for status in self._transfers.statuses:
            status.CopyFrom(TierStatus(budget_bytes=status.budget_bytes))

    def close(self) -> None:
        self._loader.close()
        self._popularity.close()
        if self._disk_cache:
            self._disk_cache.close()

    def _preload(self, keys: list[ExpertKey], readers: int) -> None:
        """Fill each tier with the most popular experts that the faster tiers have no room for."""
        transfers = self._transfers
        for target, tier in enumerate(self._tiers):
            room = {group: len(group.blobs) for group in tier.groups}
            left = []
            started = deque[ExpertKey]()
            for key in keys:
                if not room[tier.groups[key[0]]]:
                    left.append(key)
                    continue
                room[tier.groups[key[0]]] -= 1
                while len(started) > 2 * readers or not transfers.start(key, target):
                    transfers.end(started.popleft(), target)
                    note_progress()
                started.append(key)
                for lower in self._tiers[target + 1 :]:  # it only passes through these, so they evict it first
                    lower.scores[key] = -0.5
            for key in started:
                transfers.end(key, target)
                note_progress()
            keys = left

    def _count(self, expert_ids: Tensor) -> NDArray[np.intp]:
        ids = expert_ids.cpu().numpy()  # on a GPU this waits: the routing decides what is loaded
        return np.bincount(ids[ids >= 0], minlength=self._experts)

    def _max_loads(self, layer: int) -> int:
        """How many loads may run at once. They are few, so that a prefill reuses a few slots and evicts no others."""
        return min(max(min(len(group.slots) for group in self._transfers.groups[layer]) // 4, 1), _MAX_LOADS)

    def _expire_prefetches(self, layer: int, wanted: list[ExpertKey]) -> None:
        for key, load in list(self._transfers.loads.items()):
            if load.calls_left and key[0] == layer:
                load.calls_left = 0
                if key in wanted:
                    self._transfers.statuses[0].prefetch_hits += 1
            load.calls_left = max(load.calls_left - 1, 0)
            is_unwanted = not load.calls_left and key not in wanted
            if (is_unwanted and (load.future.cancel() or load.future.done())) or load.has_failed:
                self._transfers.abandon(key)

    def _count_uses(self, layer: int, wanted: list[ExpertKey], tokens: int, fractions: NDArray[np.float64]) -> None:
        """Update each tier's scores and counters. A tier counts only the uses that the faster tiers miss."""
        loads = self._transfers.loads
        for index, (tier, group) in enumerate(zip(self._tiers, self._transfers.groups[layer], strict=True)):
            update_scores(tier.scores, layer, tokens, fractions)
            hits = {key for key in wanted if (loads[key].source == index if key in loads else key in group)}
            fractions[[expert for _, expert in hits]] = 0
            wanted = [key for key in wanted if key not in hits]
            tier.status.hits += len(hits)
            tier.status.misses += len(wanted)
        self._transfers.statuses[-1].hits += len(wanted)

    def _prefetch(self, layer: int, guess: Tensor) -> None:
        """Start to load the guessed experts, the most likely first.

        A token's last choice is often wrong, so if no other token has it, it is read only while little else is.
        """
        transfers = self._transfers
        slots = transfers.groups[layer][0]
        ids = guess.cpu().numpy().T.ravel().tolist()  # first choices first
        counts = Counter(ids)
        keys = [(layer, expert) for expert, _ in counts.most_common()]
        last_choices = ids[-len(guess) :] if guess.shape[1] > _SURE_CHOICES else []
        doubtful = {expert for expert in last_choices if counts[expert] == 1}
        loaded = [key for key in keys if key in slots]
        for key in loaded:
            slots.pin(key)
        running = len([load for load in transfers.loads.values() if load.calls_left])
        most = self._max_loads(layer)
        for key in [key for key in keys if key in self._popularity.held and key not in slots]:
            limit = min(most, _BUSY_PREFETCHES) if key[1] in doubtful else most
            if running < limit and (load := transfers.start(key)):
                running += 1
                load.calls_left = _PREFETCH_CALLS
                transfers.statuses[0].prefetches += 1
        for key in loaded:
            slots.unpin(key)

    def _wait_for_load(self, layer: int, arriving: list[ExpertKey]) -> None:
        self._kernels.rest()
        transfers = self._transfers
        if arriving:
            transfers.await_next(arriving)
        else:  # loads for other calls hold every slot
            transfers.abandon(next(key for key in transfers.loads if self._formats[key[0]] == self._formats[layer]))

    def _compute(self, layer: int, keys: list[ExpertKey], rows: Tensor, expert_ids: Tensor, out: Tensor) -> None:
        group = self._transfers.groups[layer][0]
        table = np.full(self._experts, LATER, np.int32)
        for key in keys:
            table[key[1]] = group.slot_of[key]
        on_device = ExpertTable(group.blobs, upload(table, rows.device), self._formats[layer])
        self._kernels.experts(rows, expert_ids, on_device, out)
