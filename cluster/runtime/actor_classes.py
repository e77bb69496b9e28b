"""The classes that actors host, by name. Naming them imports neither torch nor transformers, nor Ray."""

from moesaic.protos.contracts.roles import Role

ROUTER = "moesaic.router.server:RouterServer"
WORKERS = {
    Role.ATTENTION: "moesaic.workers.attention.worker:AttentionWorker",
    Role.EXPERT: "moesaic.workers.experts.worker:ExpertWorker",
}
