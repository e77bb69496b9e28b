"""The classes that actors host, by name. Naming them imports neither torch nor transformers, nor Ray."""

from typing import TYPE_CHECKING

from moesaic.protos.contracts.roles import Role

ROUTER = "moesaic.router.server:RouterServer"
WORKERS = {
    Role.ATTENTION: "moesaic.workers.attention.worker:AttentionWorker",
    Role.EXPERT: "moesaic.workers.experts.worker:ExpertWorker",
}

if TYPE_CHECKING:  # mypy checks that each class has the constructor and the methods that the controller calls
    from collections.abc import Callable

    from moesaic.cluster.controller.processes.control_api import AttentionWorkerApi, ExpertWorkerApi, RouterApi
    from moesaic.cluster.controller.processes.runtime_interface import Arguments, Result
    from moesaic.router.server import RouterServer
    from moesaic.workers.attention.worker import AttentionWorker
    from moesaic.workers.experts.worker import ExpertWorker

    def _implemented_by(api: Callable[Arguments, Result]) -> Callable[[Callable[Arguments, Result]], None]: ...

    _implemented_by(RouterApi)(RouterServer)
    _implemented_by(AttentionWorkerApi)(AttentionWorker)
    _implemented_by(ExpertWorkerApi)(ExpertWorker)
