"""Running more experts than memory holds."""

from collections import Counter, deque
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.protos.process.progress import note_progress
from moesaic.workers.experts.store.eviction import Key, hottest_first, note_call
from moesaic.workers.experts.store.loader import Loader, count_readers, reader_bytes
from moesaic.workers.experts.store.popularity_file import PopularityFile
from moesaic.workers.experts.store.prefetch import Lookahead
from moesaic.workers.experts.store.tier import Budget, LayerMemory, Tier
from moesaic.workers.experts.store.transfers import Transfers
from moesaic.workers.kernels.interface import LATER, ExpertTable, Kernels
from moesaic.workers.kernels.memory import upload
from moesaic.workers.models.model import Model

_MOST_PASSING = 8  # loads for one call at a time, and as many prefetches
_PATIENCE_CALLS = 5  # other callers may come before a prefetch's layer, or that layer may have no row for this worker


class TieredExperts:
    """Kernels compute in the first tier. The last is filled from the checkpoint's own files.

    A call computes in waves: first the experts that are there, then the others as they arrive. An expert's rows have
    the same bits in any wave.
    """

    is_resident = False

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        held: Sequence[Key],
        budgets: Sequence[Budget],
        memories: Sequence[LayerMemory] = (),
        preload: bool = True,
    ) -> None:
        """The last budget also pays for the readers' buffers. Any `memories` become the first tier."""
        self._kernels, self._held, self._experts = kernels, frozenset(held), model.spec.experts
        self._budgets, self._is_by_layer = budgets, bool(memories)
        self._formats = [layer.expert_format for layer in model.weights.moe_layers]
        counts = dict.fromkeys(self._formats, 0) | Counter(self._formats[layer] for layer, _ in held)
        self._all_bytes = sum(kernels.expert_bytes(form) * count for form, count in counts.items())
        buffer_bytes = reader_bytes(model)
        readers = count_readers(budgets[-1].size_bytes, buffer_bytes)
        self._hot_set = PopularityFile(model, held)
        self._loader = Loader(kernels, readers, buffer_bytes, direct=True)
        try:
            scores = self._hot_set.scores
            self._tiers = [Tier.by_layer(budgets[0], memories, scores)] if memories else []
            for budget in budgets[len(self._tiers) :]:
                reserved_bytes = readers * buffer_bytes if budget is budgets[-1] else 0
                own = scores.copy() if self._tiers else scores
                self._tiers.append(Tier.by_format(budget, reserved_bytes, self._formats, counts, kernels, own))
            self._traffic = Transfers(model, self._tiers, self._loader)
            self._lookahead = Lookahead(model, kernels)
            self._preload(hottest_first(held, scores) if preload else [], readers)
            self._first_scores = [tier.scores.copy() for tier in self._tiers]
        except BaseException:
            self.close()
            raise

    def run(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> int:
        guess = self._lookahead.guess(layer, rows)
        counts = self._count(expert_ids)
        if len(counts) > self._experts or counts.sum() != len(out):
            raise ValueError(f"the ids do not name {len(out)} of {self._experts} experts")
        wanted = [(layer, expert) for expert in counts.nonzero()[0].tolist()]
        self._settle_prefetches(layer, wanted)
        self._account(layer, wanted, len(rows), counts / max(len(rows), 1))

        traffic, slots = self._traffic, self._traffic.pools(layer)[0].slots
        arriving = [key for key in wanted if key in traffic.loads]
        missing = deque(key for key in wanted if key not in slots)
        there = [key for key in wanted if key in slots and key not in traffic.loads]
        for key in there:
            slots.pin(key)
        try:
            while there or arriving or missing:
                while missing and len(arriving) < self._window(layer) and traffic.start(missing[0]):
                    arriving.append(missing.popleft())
                if guess is not None and not missing:  # behind all that this call needs
                    self._prefetch(layer + 1, guess)
                    guess = None
                if not there:
                    self._await(layer, arriving)
                for key in [key for key in arriving if traffic.loads[key].future.done()]:
                    arriving.remove(key)
                    traffic.end(key)
                    slots.pin(key)
                    there.append(key)
                if there:
                    self._compute(layer, there, rows, expert_ids, out)
                while there:
                    slots.unpin(there.pop())
        finally:
            for key in there:
                slots.unpin(key)
        return len(wanted)

    def hold(self, keys: Collection[Key]) -> None:
        """Any expert is loaded when it is wanted, so this only tells what to prefetch and to remember."""
        self._held = frozenset(keys)
        self._hot_set.own(keys)

    @property
    def taken_bytes(self) -> int:
        return self._tiers[0].status.budget_bytes

    def suits(self, budgets: Sequence[Budget], all_bytes: int) -> bool:
        """Whether its tiers have the sizes that these budgets give to experts of that size."""
        if [budget.size_bytes for budget in budgets] != [budget.size_bytes for budget in self._budgets]:
            return False
        # A tier has no more slots than there were experts at its start.
        return all_bytes <= self._all_bytes or all(
            budget.size_bytes is not None and budget.size_bytes <= self._all_bytes for budget in budgets
        )

    def hand_over(self) -> list[LayerMemory]:
        """The first tier, unless layers share its slots. No call may be running, or follow."""
        for key in list(self._traffic.loads):
            self._traffic.abandon(key)
        tier = self._tiers[0]
        return [
            LayerMemory(blobs, {key[1]: slots[key] for key in hottest_first(slots, tier.scores)})
            for blobs, slots in (tier.pools if self._is_by_layer else ())
        ]

    def measure(self) -> dict[str, TierStatus]:
        return {tier.name: tier.measure() for tier in self._tiers} | {"ssd": self._traffic.statuses[-1]}

    def forget_calls(self) -> None:
        for tier, scores in zip(self._tiers, self._first_scores, strict=True):
            tier.scores[:] = scores
        for status in self._traffic.statuses:
            status.CopyFrom(TierStatus(budget_bytes=status.budget_bytes))

    def close(self) -> None:
        self._loader.close()
        self._hot_set.close()

    def _preload(self, keys: list[Key], readers: int) -> None:
        """Each tier gets the hottest experts that the ones above have no room for."""
        traffic, left = self._traffic, keys
        for target, tier in enumerate(self._tiers):
            room = {pool.slots: pool.slots.count for pool in tier.pools}
            keys, left, started = left, [], deque[Key]()
            for key in keys:
                if not room[tier.pools[key[0]].slots]:
                    left.append(key)
                    continue
                room[tier.pools[key[0]].slots] -= 1
                while len(started) > 2 * readers or not traffic.start(key, target):
                    traffic.end(started.popleft(), target)
                    note_progress()
                started.append(key)
                for lower in self._tiers[target + 1 :]:  # it only passes through those
                    lower.scores[key] = -0.5
            for key in started:
                traffic.end(key, target)
                note_progress()

    def _count(self, expert_ids: Tensor) -> NDArray[np.intp]:
        ids = expert_ids.cpu().numpy()  # on a GPU this waits: the routing decides what is loaded
        return np.bincount(ids[ids >= 0], minlength=self._experts)

    def _window(self, layer: int) -> int:
        """Few loads at a time, so that a prefill streams through a few slots and evicts nothing else."""
        return min(max(min(pool.slots.count for pool in self._traffic.pools(layer)) // 4, 1), _MOST_PASSING)

    def _settle_prefetches(self, layer: int, wanted: list[Key]) -> None:
        for key, load in list(self._traffic.loads.items()):
            if load.expected_for and key[0] == layer:
                load.expected_for = 0
                self._traffic.statuses[0].prefetch_hits += key in wanted
            load.expected_for = max(load.expected_for - 1, 0)
            is_unwanted = not load.expected_for and key not in wanted
            if (is_unwanted and (load.future.cancel() or load.future.done())) or load.has_failed:
                self._traffic.abandon(key)

    def _account(self, layer: int, wanted: list[Key], tokens: int, shares: NDArray[np.float64]) -> None:
        """A tier's popularity counts only the uses that the tiers above it miss."""
        loads = self._traffic.loads
        for index, (tier, pool) in enumerate(zip(self._tiers, self._traffic.pools(layer), strict=True)):
            note_call(tier.scores, layer, tokens, shares)
            hits = {key for key in wanted if (loads[key].source == index if key in loads else key in pool.slots)}
            shares[[expert for _, expert in hits]] = 0
            wanted = [key for key in wanted if key not in hits]
            tier.status.hits += len(hits)
            tier.status.misses += len(wanted)
        self._traffic.statuses[-1].hits += len(wanted)

    def _prefetch(self, layer: int, guess: Tensor) -> None:
        traffic, slots, counts = self._traffic, self._traffic.pools(layer)[0].slots, self._count(guess)
        experts = dict.fromkeys(guess.cpu().numpy().T.ravel().tolist())  # first choices first
        keys = [(layer, expert) for expert in sorted(experts, key=lambda expert: -counts[expert])]
        there = [key for key in keys if key in slots]
        for key in there:
            slots.pin(key)
        room = self._window(layer) - sum(bool(load.expected_for) for load in traffic.loads.values())
        for key in [key for key in keys if key in self._held and key not in slots][: max(room, 0)]:
            if load := traffic.start(key):
                load.expected_for = _PATIENCE_CALLS
                traffic.statuses[0].prefetches += 1
        for key in there:
            slots.unpin(key)

    def _await(self, layer: int, arriving: list[Key]) -> None:
        self._kernels.rest()
        if arriving:
            self._traffic.await_any(arriving)
        else:  # loads for other calls hold every slot
            self._traffic.abandon(
                next(key for key in self._traffic.loads if self._formats[key[0]] == self._formats[layer])
            )

    def _compute(self, layer: int, keys: list[Key], rows: Tensor, expert_ids: Tensor, out: Tensor) -> None:
        blobs, slots = self._traffic.pools(layer)[0]
        table = np.full(self._experts, LATER, np.int32)
        for key in keys:
            table[key[1]] = slots[key]
        self._kernels.experts(
            rows, expert_ids, ExpertTable(blobs, upload(table, rows.device), self._formats[layer]), out
        )
