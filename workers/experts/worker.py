"""An expert worker: a function from (layer, rows, expert ids) to outputs, served to any number of links."""

import threading
from collections.abc import Sequence

from torch import Tensor

from moesaic.protos.settings import WorkerInfo, WorkerSettings
from moesaic.workers.exchange.callee import LinkServer
from moesaic.workers.exchange.terms import LinkTerms
from moesaic.workers.experts.store import ExpertStore
from moesaic.workers.startup import open_model_and_kernels


class ExpertWorker:
    def __init__(self, settings: WorkerSettings, held: Sequence[tuple[int, int]]) -> None:
        """Loads the (layer, expert) pairs in `held`, and starts to accept links."""
        model, self._kernels = open_model_and_kernels(settings)
        self._store = ExpertStore(model, self._kernels, held)
        self._one_pass = threading.Lock()
        self._server = LinkServer(settings.host, LinkTerms.of(model, settings), self._run, settings.peer_timeout_s)
        self.info = WorkerInfo(self._server.address, self._kernels.name, len(held))

    def close(self) -> None:
        self._server.close()

    def _run(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> int:
        with self._one_pass:
            count = self._store.run(layer, rows, expert_ids, out)
            self._kernels.rest()
            return count
