"""Writing a plan as a config file for `moesaic serve`."""

import math
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml

from moesaic.cluster.config.loader import config_keys
from moesaic.cluster.config.printing import given_values
from moesaic.cluster.config.schema import CONFIG_VERSION, Config
from moesaic.cluster.config.yaml_files import merge, nest
from moesaic.cluster.planning.goals import Plan
from moesaic.cluster.policies.autoscaler import TARGET_SHARE
from moesaic.cluster.user_io.text_files import typed_path


def as_config(plan: Plan, prefill_workers: int = 0) -> str:
    """Return YAML with the user's own settings and those that the plan has chosen.

    The `prefill_workers` are taken from its attention workers.
    """
    scenario = plan.scenario
    pool_sizes = {"attention.workers": scenario.attention.workers, "experts.workers": scenario.experts.workers}
    if prefill_workers:
        pool_sizes |= {
            "attention.workers": scenario.attention.workers - prefill_workers,
            "prefill.workers": prefill_workers,
        }
    if scenario.groups > 1:
        pool_sizes["groups"] = scenario.groups
    settings: dict[str, Any] = {}
    for key, value in (_planned_settings(plan) | _own_settings(scenario.config) | pool_sizes).items():
        settings = merge(settings, nest(key, str(value) if isinstance(value, Path) else value), overwrite=False)
    title = f"# From `moesaic plan`, for {scenario.nodes} x ({scenario.hardware.name})\n"
    return title + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _own_settings(config: Config) -> dict[str, Any]:
    """The settings that differ from the defaults. A model's path is made absolute, so it works from any folder."""
    defaults = Config()
    values = {key: attrgetter(key)(config) for key in config_keys()}
    changed = {key: value for key, value in values.items() if value != attrgetter(key)(defaults)}
    if config.deployments:
        changed["deployments"] = [given_values(own) for own in config.deployments]
    model = typed_path(config.model)
    if model.exists():
        changed["model"] = (model.parent if model.is_file() else model).absolute()
    return changed


def _planned_settings(plan: Plan) -> dict[str, Any]:
    scenario = plan.scenario
    defaults = Config()
    qps = TARGET_SHARE * plan.max_qps / scenario.attention_workers
    planned = {
        "version": CONFIG_VERSION,
        "model": scenario.config.model,
        "attention.device": scenario.attention.device,
    }
    if qps:
        planned["autoscale.attention.target_qps"] = float(f"{qps:.3g}")
    if plan.memory.kv_budget_bytes:
        planned["attention.kv_cache"] = f"{math.ceil(plan.memory.kv_budget_bytes / 2**20)}MiB"
    if plan.memory.dense_budget_bytes:
        planned["attention.weights"] = f"{math.ceil(plan.memory.dense_budget_bytes / 2**10)}KiB"
    if scenario.sequences > defaults.attention.max_running:
        planned |= {"attention.max_running": scenario.sequences, "attention.max_batch_tokens": scenario.batch_tokens}
    if scenario.workload.concurrency > defaults.router.max_requests:
        planned["router.max_requests"] = scenario.workload.concurrency
    expert_memory = plan.memory.footprints[scenario.pools.with_experts]
    budgets = (  # a GPU that holds all its experts is left to choose how much of the tables it holds
        ("experts.hbm", expert_memory.gpu, scenario.experts_share_bytes),
        ("experts.dram", expert_memory.host, scenario.share_bytes),
    )
    for key, parts, all_bytes in budgets:
        if 0 < parts.get("experts", 0) < all_bytes:
            planned[key] = f"{(parts['experts'] + parts.get('streamed layers', 0)) >> 10}KiB"
    return planned
