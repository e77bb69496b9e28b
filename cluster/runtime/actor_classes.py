"""The classes that actors host, by name. Naming them imports neither torch nor transformers, nor Ray."""

ROUTER = "moesaic.router.server:RouterServer"
WORKERS = {
    "attention": "moesaic.workers.attention.worker:AttentionWorker",
    "expert": "moesaic.workers.experts.worker:ExpertWorker",
}
