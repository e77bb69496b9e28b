"""An expert worker's share of the experts, which changes while it serves."""

import threading
from collections.abc import Sequence

from torch import Tensor

from moesaic.protos.admin_pb2 import TierStatus
from moesaic.workers.experts.residency import Key
from moesaic.workers.experts.resident import ResidentExperts
from moesaic.workers.experts.store import ExpertStore, bytes_of, open_store, settle_budget
from moesaic.workers.experts.tiered import TieredExperts
from moesaic.workers.experts.tiers import Budget
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.models.model import Model


class Share:
    """It moves to tiers when it outgrows its budget, and back when it fits again."""

    def __init__(self, model: Model, kernels: Kernels, held: Sequence[Key], budgets: Sequence[Budget]) -> None:
        self.held = frozenset(held)
        self.store: ExpertStore = open_store(model, kernels, held, budgets)
        self._model, self._kernels = model, kernels
        self._running, self._changing = threading.Lock(), threading.Lock()

    def run(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> int:
        with self._running:
            return self.store.run(layer, rows, expert_ids, out)

    def hold(self, keys: Sequence[Key], budgets: Sequence[Budget], keep_old: bool) -> None:
        """Returns once `keys` are loaded. With `keep_old`, the others stay too if there is room for them."""
        with self._changing:
            first, *lower = budgets
            held_bytes = self.store.measure()[first.name].resident_bytes
            for held in [self.held.union(keys)] * keep_old + [frozenset(keys)]:
                all_bytes = bytes_of(self._model, self._kernels, held)
                budget = settle_budget(first, all_bytes, held_bytes)
                if fits := budget.size_bytes is None or budget.size_bytes >= all_bytes:
                    break
            if fits != self.store.is_resident:
                with self._running:
                    self.store.close()
                    self.store = ResidentExperts(self._model, self._kernels, [], budget)  # frees the old memory first
                    if not fits:
                        self.store = TieredExperts(self._model, self._kernels, keys, [budget, *lower], preload=False)
            if isinstance(self.store, ResidentExperts):
                self.store.budget = budget
                if budget.size_bytes is not None and not held >= self.held:  # make room before taking more
                    self.store.hold(held & self.held)
            self.store.hold(held)
            self.held = held

    def measure(self) -> dict[str, TierStatus]:
        return self.store.measure()
