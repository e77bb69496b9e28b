"""The classes that actors host, by name. Naming them imports neither torch nor transformers, nor Ray."""

from typing import TYPE_CHECKING

from moesaic.protos.contracts.roles import Role

ROUTER = "moesaic.router.server:RouterServer"
WORKERS = {
    Role.ATTENTION: "moesaic.workers.attention.worker:AttentionWorker",
    Role.PREFILL: "moesaic.workers.attention.worker:AttentionWorker",
    Role.EXPERT: "moesaic.workers.experts.worker:ExpertWorker",
    Role.ENCODER: "moesaic.workers.encoder.worker:EncoderWorker",
}

if TYPE_CHECKING:  # mypy checks that each class has the constructor and the methods that the controller calls
    from collections.abc import Callable

    from moesaic.cluster.controller.processes import interfaces
    from moesaic.cluster.controller.processes.interfaces import Args, Result
    from moesaic.router.server import RouterServer
    from moesaic.workers.attention.worker import AttentionWorker
    from moesaic.workers.encoder.worker import EncoderWorker
    from moesaic.workers.experts.worker import ExpertWorker

    def _implemented_by(api: Callable[Args, Result]) -> Callable[[Callable[Args, Result]], None]: ...

    _implemented_by(interfaces.RouterApi)(RouterServer)
    _implemented_by(interfaces.AttentionWorkerApi)(AttentionWorker)
    _implemented_by(interfaces.ExpertWorkerApi)(ExpertWorker)
    _implemented_by(interfaces.EncoderWorkerApi)(EncoderWorker)
