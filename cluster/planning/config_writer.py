"""Writing a plan as a config file for `moesaic serve`."""

import math
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml

from moesaic.cluster.config.loader import config_keys
from moesaic.cluster.config.schema import CONFIG_VERSION, Config
from moesaic.cluster.config.yaml_files import merge, nest
from moesaic.cluster.planning.search import Plan
from moesaic.cluster.policies.autoscaler import OF_CAPACITY
from moesaic.cluster.user_io.paths import typed_path


def as_config(plan: Plan) -> str:
    """Return YAML with the user's own settings and those that the plan has chosen."""
    setup = plan.setup
    pool_sizes = {"attention.workers": setup.attention.workers, "experts.workers": setup.experts.workers}
    settings: dict[str, Any] = {}
    for key, value in (_planned_settings(plan) | _own_settings(setup.config) | pool_sizes).items():
        settings = merge(settings, nest(key, str(value) if isinstance(value, Path) else value), overwrite=False)
    title = f"# From `moesaic plan`, for {setup.hardware.nodes} x ({setup.hardware.name})\n"
    return title + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _own_settings(config: Config) -> dict[str, Any]:
    """The settings that differ from the defaults. A model's path is made absolute, so it works from any folder."""
    defaults = Config()
    values = {key: attrgetter(key)(config) for key in config_keys()}
    changed = {key: value for key, value in values.items() if value != attrgetter(key)(defaults)}
    model = typed_path(config.model)
    if model.exists():
        changed["model"] = (model.parent if model.is_file() else model).absolute()
    return changed


def _planned_settings(plan: Plan) -> dict[str, Any]:
    setup = plan.setup
    defaults = Config()
    qps = OF_CAPACITY * plan.speed.tokens_per_s / setup.workload.output_tokens / setup.attention.workers
    planned = {
        "version": CONFIG_VERSION,
        "model": setup.config.model,
        "attention.device": setup.attention.device,
        "autoscale.attention.target_qps": float(f"{qps:.3g}"),
    }
    if plan.fit.kv_budget_bytes:
        planned["attention.kv_cache"] = f"{math.ceil(plan.fit.kv_budget_bytes / 2**20)}MiB"
    if setup.sequences > defaults.attention.max_running:
        planned |= {"attention.max_running": setup.sequences, "attention.max_batch_tokens": setup.batch_tokens}
    if setup.workload.concurrency > defaults.router.max_requests:
        planned["router.max_requests"] = setup.workload.concurrency
    expert_memory = plan.fit.expert or plan.fit.attention
    for key, parts in (("experts.hbm", expert_memory.gpu), ("experts.dram", expert_memory.host)):
        if 0 < parts.get("experts", 0) < setup.share_bytes:
            planned[key] = f"{parts['experts'] >> 10}KiB"
    return planned
