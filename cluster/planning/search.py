"""Trying each size of the pools that the config allows, and keeping the fastest plan that fits."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from moesaic.cluster.config.schema import Config
from moesaic.cluster.layout.config_to_settings import max_model_len
from moesaic.cluster.layout.pool_sizes import size_pools
from moesaic.cluster.planning.hardware import Hardware
from moesaic.cluster.planning.memory import MemoryPlan, plan_memory
from moesaic.cluster.planning.model_sizes import ModelSizes
from moesaic.cluster.planning.scenario import Scenario, Workload
from moesaic.cluster.planning.speed import Speed, SpeedEstimator
from moesaic.protos.contracts.settings import MAX_WORKERS
from moesaic.protos.errors import ConfigError

_SHORT_STEP_TOKENS = 1024  # a shorter step needs smaller link buffers, which can let the experts fit in HBM


@dataclass(frozen=True)
class Plan:
    """A scenario that fits its hardware, with its estimated memory and speed."""

    scenario: Scenario
    memory: MemoryPlan
    speed: Speed


def check_workload(config: Config, sizes: ModelSizes, workload: Workload) -> None:
    context = max_model_len(config, sizes.spec)
    tokens = workload.prompt_tokens + workload.output_tokens
    if tokens > context:
        raise ConfigError(f"a request of {tokens} tokens does not fit the context of {context}")


def choose(config: Config, sizes: ModelSizes, hardware: Hardware, workload: Workload) -> Plan:
    """The plan with the highest throughput. Raises `ConfigError` if none fits."""
    plans = []
    refusals = []
    step_sizes = [config.attention.max_batch_tokens]
    if hardware.gpus and step_sizes == ["auto"]:
        step_sizes.append(_SHORT_STEP_TOKENS)
    pool_sizes = dict.fromkeys(
        (_allowed(config, "attention", attention), _allowed(config, "experts", experts))
        for attention, experts in _pool_sizes(config, hardware)
    )
    for (attention, experts), tokens in itertools.product(pool_sizes, step_sizes):
        sections = {
            "attention": config.attention.model_copy(update={"workers": attention, "max_batch_tokens": tokens}),
            "experts": config.experts.model_copy(update={"workers": experts}),
        }
        candidate = config.model_copy(update=sections)
        try:
            pools = size_pools(candidate, hardware.nodes * hardware.gpus)
            scenario = Scenario(candidate, sizes, hardware, workload, pools)
            memory = plan_memory(scenario)
            plans.append(Plan(scenario, memory, SpeedEstimator(scenario, memory.tiers).estimate()))
        except ConfigError as error:
            refusals.append(f"With {attention} attention and {experts} expert workers, {error}")
    if not plans:
        raise ConfigError(f"nothing fits {hardware.nodes} x ({hardware.name}). {refusals[0]}")
    return max(plans, key=lambda plan: plan.speed.tokens_per_s)


def _allowed(config: Config, section: str, workers: int) -> int:
    """Lower an automatic number of workers to what `serve` accepts."""
    if config.autoscale.enabled and getattr(config, section).workers == "auto":
        workers = min(workers, getattr(config.autoscale, section).max)
    return min(workers, MAX_WORKERS)


def _pool_sizes(config: Config, hardware: Hardware) -> Iterator[tuple[int, int]]:
    """The sizes that use every device. The first has the most attention workers, and so the best chance to fit."""
    attention = config.attention
    experts = config.experts
    devices = hardware.nodes * (hardware.gpus if hardware.gpus and attention.device != "cpu" else 1)
    if attention.workers != "auto":
        counts = [attention.workers]
    elif experts.device == "cpu" and hardware.gpus:
        counts = [devices]
    else:
        counts = list(range(devices, 0, -1)) if experts.workers == "auto" else [max(devices - experts.workers, 1)]
    for count in counts:
        if experts.workers != "auto":
            yield count, experts.workers
        elif experts.device == "cpu" and hardware.gpus:
            yield count, max(hardware.nodes, experts.copies)
        elif attention.device == "cpu" and hardware.gpus:
            yield count, hardware.nodes * hardware.gpus
        else:
            yield count, max(devices - count, experts.copies if experts.copies > 1 else 0)
