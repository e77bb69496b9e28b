"""Trying the pools' sizes that the config leaves open, and keeping the fastest that fits."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from moesaic.cluster.config.schema import Config
from moesaic.cluster.layout.initial import context_of
from moesaic.cluster.layout.pool_sizes import size_pools
from moesaic.cluster.planning.hardware import Hardware
from moesaic.cluster.planning.memory import Fit, fit
from moesaic.cluster.planning.model_sizes import ModelSizes
from moesaic.cluster.planning.scenario import Scenario, Workload
from moesaic.cluster.planning.speed import Speed, Timing
from moesaic.protos.contracts.settings import MAX_WORKERS
from moesaic.protos.errors import ConfigError

_SHORT_STEP = 1024  # tokens; its smaller link buffers can let the experts fit HBM


@dataclass(frozen=True)
class Plan:
    setup: Scenario
    fit: Fit
    timing: Timing
    speed: Speed


def check_workload(config: Config, shape: ModelSizes, workload: Workload) -> None:
    max_model_len, tokens = context_of(config, shape.spec), workload.prompt_tokens + workload.output_tokens
    if tokens > max_model_len:
        raise ConfigError(f"a request of {tokens} tokens does not fit the context of {max_model_len}")


def choose(config: Config, shape: ModelSizes, hardware: Hardware, workload: Workload) -> Plan:
    plans, refusals = [], []
    steps = [config.attention.max_batch_tokens]
    if hardware.gpus and steps == ["auto"]:
        steps.append(_SHORT_STEP)
    for (attention, experts), tokens in itertools.product(_allowed_sizes(config, hardware), steps):
        sized = config.model_copy(
            update={
                "attention": config.attention.model_copy(update={"workers": attention, "max_batch_tokens": tokens}),
                "experts": config.experts.model_copy(update={"workers": experts}),
            }
        )
        try:
            setup = Scenario(sized, shape, hardware, workload, *size_pools(sized, hardware.nodes * hardware.gpus))
            timing = Timing(setup, (fitted := fit(setup)).tiers)
            plans.append(Plan(setup, fitted, timing, timing.speed()))
        except ConfigError as error:
            refusals.append(f"With {attention} attention and {experts} expert workers, {error}")
    if not plans:
        raise ConfigError(f"nothing fits {hardware.nodes} x ({hardware.name}). {refusals[0]}")
    return max(plans, key=lambda plan: plan.speed.tokens_per_s)


def _allowed_sizes(config: Config, hardware: Hardware) -> list[tuple[int, int]]:
    """The sizes to try, with those that the config leaves open cut down to what `serve` accepts."""

    def allowed(workers: int, pool: str) -> int:
        return min(workers, _most_workers(config, pool)) if getattr(config, pool).workers == "auto" else workers

    sizes = ((allowed(first, "attention"), allowed(second, "experts")) for first, second in _sizes(config, hardware))
    return list(dict.fromkeys(sizes))


def _most_workers(config: Config, pool: str) -> int:
    """The largest size that the pool, named by its section of the config, may have."""
    return min(getattr(config.autoscale, pool).max, MAX_WORKERS) if config.autoscale.enabled else MAX_WORKERS


def _sizes(config: Config, hardware: Hardware) -> Iterator[tuple[int, int]]:
    """Those that use every device. The first has the most attention workers, and so the best chance to fit."""
    attention, experts = config.attention, config.experts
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
