"""An expert worker: a function from (layer, rows, expert ids) to outputs, served to any number of links."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moesaic.protos.admin_pb2 import WorkerStatus
from moesaic.protos.settings import WorkerInfo, WorkerSettings
from moesaic.workers.exchange.callee import LinkServer
from moesaic.workers.exchange.terms import LinkEnd
from moesaic.workers.experts.meeting import MeetingPolicy
from moesaic.workers.experts.merger import Merger
from moesaic.workers.experts.store import budgets_on, open_store
from moesaic.workers.models.spec import ModelSpec
from moesaic.workers.startup import measure_device, naming_full_gpu, open_model_and_kernels

# Rows for each expert from which a pass is bound by arithmetic, not by reading the weights.
_PLENTY_ROWS = {"cpu": 16, "cuda": 128}


class ExpertWorker:
    @naming_full_gpu()
    def __init__(self, settings: WorkerSettings, held: Sequence[tuple[int, int]]) -> None:
        """Loads the (layer, expert) pairs in `held`, and starts to accept links."""
        model, self._kernels = open_model_and_kernels(settings)
        budgets = budgets_on(self._kernels.device, settings)
        self._store = open_store(model, self._kernels, held, budgets)
        self._pairs = self._reads = 0
        if self._kernels.device.type == "cuda":
            for key in {model.weights.layers[key[0]].expert_format: key for key in held}.values():
                self._warm_up(model.spec, *key)
            self._store.forget_calls()
        layers = model.spec.layers
        policy = MeetingPolicy(layers, _PLENTY_ROWS[settings.device] * len(held) // layers)
        merger = Merger(self._run_pass, policy if settings.merge_calls else None)
        self._server = LinkServer(settings.host, LinkEnd.of(model, settings, self._kernels.device), merger.compute)
        status = WorkerStatus(kernels=self._kernels.name, experts=len(held), tiers=self._store.measure())
        self.info = WorkerInfo(self._server.address, status)

    def measure(self) -> WorkerStatus:
        """The fields of the status that change while it serves."""
        status = measure_device(self._kernels.device)
        status.MergeFrom(WorkerStatus(tiers=self._store.measure()))
        status.expert_rows, status.expert_passes = self._pairs, self._reads
        return status

    def close(self) -> None:
        self._server.close()
        self._store.close()

    def _warm_up(self, spec: ModelSpec, layer: int, expert: int) -> None:
        """A GPU's kernels are compiled at their first call, which no link should have to wait for."""
        rows = torch.zeros(1, spec.width, dtype=self._kernels.dtype, device=self._kernels.device)
        expert_ids = torch.tensor([[expert] + [-1] * (spec.top_k - 1)], dtype=torch.int32, device=rows.device)
        self._store.run(layer, rows, expert_ids, torch.empty_like(rows))

    def _run_pass(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> None:
        reads = self._store.run(layer, rows, expert_ids, out)
        self._kernels.rest()
        if reads:
            self._pairs += out.shape[0]
            self._reads += reads
