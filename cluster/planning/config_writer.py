"""A plan as a config for `serve`."""

import math
from operator import attrgetter
from pathlib import Path

import yaml

from moesaic.cluster.config.loader import config_keys, nest
from moesaic.cluster.config.schema import CONFIG_VERSION, Config
from moesaic.cluster.planning.search import Plan
from moesaic.cluster.policies.autoscaler import OF_CAPACITY
from moesaic.cluster.user_io.paths import typed_path


def as_config(plan: Plan) -> str:
    """The user's own settings, and what the plan has settled."""
    setup, usual = plan.setup, Config()
    values = {key: value for key in config_keys() if (value := attrgetter(key)(setup.config)) != attrgetter(key)(usual)}
    if (model := typed_path(setup.config.model)).exists():
        values["model"] = (model.parent if model.is_file() else model).absolute()
    qps = OF_CAPACITY * plan.speed.tokens_per_s / setup.workload.output_tokens / setup.attention.workers
    planned = {
        "version": CONFIG_VERSION,
        "model": setup.config.model,
        "attention.device": setup.attention.device,
        "autoscale.attention.target_qps": float(f"{qps:.3g}"),
    }
    if plan.fit.kv_budget_bytes:
        planned["attention.kv_cache"] = f"{math.ceil(plan.fit.kv_budget_bytes / 2**20)}MiB"
    if setup.sequences > usual.attention.max_running:
        planned |= {"attention.max_running": setup.sequences, "attention.max_batch_tokens": setup.batch_tokens}
    if setup.workload.concurrency > usual.router.max_requests:
        planned["router.max_requests"] = setup.workload.concurrency
    holder = plan.fit.expert or plan.fit.attention
    for key, parts in (("experts.hbm", holder.gpu), ("experts.dram", holder.host)):
        if 0 < parts.get("experts", 0) < setup.share_bytes:
            planned[key] = f"{parts['experts'] >> 10}KiB"
    sizes = {"attention.workers": setup.attention.workers, "experts.workers": setup.experts.workers}
    settings = {key: str(own) if isinstance(own, Path) else own for key, own in (planned | values | sizes).items()}
    title = f"# From `moesaic plan`, for {setup.hardware.nodes} x ({setup.hardware.name})\n"
    return title + yaml.safe_dump(nest(settings), sort_keys=False, allow_unicode=True)
