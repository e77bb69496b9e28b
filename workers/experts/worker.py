"""An expert worker: a function from (layer, rows, expert ids) to outputs, served to any number of links."""

import threading
from collections.abc import Sequence

from torch import Tensor

from moesaic.protos.admin_pb2 import WorkerStatus
from moesaic.protos.settings import WorkerInfo, WorkerSettings
from moesaic.workers.exchange.callee import LinkServer
from moesaic.workers.exchange.terms import LinkEnd, RequestBuffer
from moesaic.workers.experts.store import ExpertStore
from moesaic.workers.startup import measure_device, naming_full_gpu, open_model_and_kernels


class ExpertWorker:
    @naming_full_gpu()
    def __init__(self, settings: WorkerSettings, held: Sequence[tuple[int, int]]) -> None:
        """Loads the (layer, expert) pairs in `held`, and starts to accept links."""
        model, self._kernels = open_model_and_kernels(settings)
        self._store = ExpertStore(model, self._kernels, held)
        self._one_pass = threading.Lock()
        end = LinkEnd.of(model, settings, self._kernels.device)
        if held:
            self._warm_up(end, *held[0])
        self._server = LinkServer(settings.host, end, self._run)
        self.info = WorkerInfo(self._server.address, WorkerStatus(kernels=self._kernels.name, experts=len(held)))

    def measure(self) -> WorkerStatus:
        """The fields of the status that change while it serves."""
        return measure_device(self._kernels.device)

    def close(self) -> None:
        self._server.close()

    def _warm_up(self, end: LinkEnd, layer: int, expert: int) -> None:
        """A GPU's kernels are compiled at their first call, which no link should have to wait for."""
        _, expert_ids, rows = RequestBuffer(end, 1).views(1)
        expert_ids.fill_(-1)[0, 0] = expert
        self._run(layer, rows, expert_ids, end.new_outputs(1)[:1])

    def _run(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> None:
        with self._one_pass:
            self._store.run(layer, rows, expert_ids, out)
            self._kernels.rest()
