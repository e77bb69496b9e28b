"""Showing a plan, as JSON or as text."""

import math
from dataclasses import asdict
from typing import Any

from moesaic.cluster.layout.pool_sizes import PoolSize
from moesaic.cluster.planning.memory import HEAD_BYTES
from moesaic.cluster.planning.scenario import Scenario
from moesaic.cluster.planning.search import Plan
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.workers.footprint import Footprint

_ROUTER_TOKENS_PER_S = 12_000
_MAX_GROUP = 8  # up to this many workers in each pool, a link for each pair is cheap


def figures(plan: Plan) -> dict[str, Any]:
    """What `--json` prints. Sizes are in bytes."""
    return {
        "estimated_from": plan.scenario.hardware.origin,
        "attention": _pool_figures(plan, plan.scenario.attention),
        "experts": _pool_figures(plan, plan.scenario.experts),
        "tiers": plan.memory.tiers,
        "host_memory_bytes": _host_memory_bytes(plan),
        **asdict(plan.speed),
        "dollars_per_million_tokens": _dollars_per_million_tokens(plan),
    }


def describe(plan: Plan) -> str:
    """What the command prints without `--json`."""
    rows = _scenario_rows(plan.scenario) | _memory_rows(plan) | _speed_rows(plan)
    width = max(map(len, rows))
    lines = [f"Estimates for {plan.scenario.config.model}, from {plan.scenario.hardware.origin}", ""]
    return "\n".join([*lines, *(f"{title:<{width}}  {text}" for title, text in rows.items()), *_notes(plan)])


def _pool_figures(plan: Plan, pool: PoolSize) -> dict[str, Any]:
    memory = plan.memory.footprints.get(pool, Footprint({}, {}, 0))
    return {"workers": pool.workers, "device": pool.device, "host": memory.host, "gpu": memory.gpu}


def _host_memory_bytes(plan: Plan) -> int:
    return HEAD_BYTES + sum(pool.workers * sum(own.host.values()) for pool, own in plan.memory.footprints.items())


def _dollars_per_million_tokens(plan: Plan) -> float:
    hardware = plan.scenario.hardware
    return hardware.nodes * hardware.price * 1e6 / 3600 / plan.speed.tokens_per_s


def _scenario_rows(scenario: Scenario) -> dict[str, str]:
    hardware = scenario.hardware
    weights = scenario.sizes.weights
    attention, experts = scenario.pools
    concurrency, prompt, output = scenario.workload
    expert_pool = f"{experts.workers} expert on {experts.device}" if experts.workers else "experts colocated"
    experts_size = format_size(weights.all_experts_bytes)
    return {
        "model": f"{weights.dtype}, {format_size(weights.dense_bytes)} dense, {experts_size} of experts",
        "hardware": f"{hardware.nodes} x ({hardware.name}, {format_size(hardware.host.memory_bytes)} of memory)",
        "workload": f"{concurrency:,} requests at once, each {prompt:,} tokens in and {output:,} out",
        "pools": f"{attention.workers} attention on {attention.device}, {expert_pool}",
    }


def _memory_rows(plan: Plan) -> dict[str, str]:
    rows = {}
    for pool, memory in plan.memory.footprints.items():
        for place, parts in (("GPU", memory.gpu), ("host", memory.host)):
            if parts:
                listed = ", ".join(f"{format_size(size)} {name}" for name, size in parts.items())
                rows[f"{pool.role} worker, {place}"] = f"{format_size(sum(parts.values()))}: {listed}"
    tiers = ", ".join(f"{format_size(size)} from {tier.upper()}" for tier, size in plan.memory.tiers.items())
    return rows | {"a worker's experts": tiers, "all host memory": format_size(_host_memory_bytes(plan))}


def _speed_rows(plan: Plan) -> dict[str, str]:
    speed = plan.speed
    hardware = plan.scenario.hardware
    rows = {}
    if plan.scenario.experts.workers:
        rows["micro-batches"] = ", ".join(f"{count} in {phase}" for phase, count in speed.micro_batches.items())
        rows["network"] = f"{format_size(speed.network_bytes_per_token)} for a token"
        rows["a message"] = f"{speed.message_s * 1e3:.2f} ms there and back, in decode"
    rows["throughput"] = f"{speed.tokens_per_s:,.1f} output tokens/s; {speed.decode_tokens_per_s:,.1f} in decode alone"
    rows["latency"] = (
        f"{speed.first_token_s * 1e3:,.0f} ms to a first token, {speed.between_tokens_s * 1e3:,.1f} ms between tokens"
    )
    price = f"${hardware.nodes * hardware.price:,.2f} an hour (--price sets a node's)"
    rows["cost"] = f"${_dollars_per_million_tokens(plan):,.3f} for a million output tokens, at {price}"
    return rows


def _notes(plan: Plan) -> list[str]:
    scenario = plan.scenario
    attention, experts = scenario.pools
    notes = []
    if len(plan.memory.tiers) > 1:
        notes.append(
            "The experts do not fit their first tier. Real routing is skewed, so expect more hits than this assumes."
        )
    bounds = scenario.config.autoscale
    all_gpus = scenario.hardware.nodes * scenario.hardware.gpus
    idle_gpus = all_gpus - attention.gpus - experts.gpus
    is_bounded = attention.workers == bounds.attention.max or experts.workers == bounds.experts.max
    if bounds.enabled and is_bounded and idle_gpus:
        notes.append(
            f"{idle_gpus} of the {all_gpus} GPUs stay idle, and count in the cost: autoscale.attention.max is"
            f" {bounds.attention.max} and autoscale.experts.max is {bounds.experts.max}."
        )
    routers = math.ceil(plan.speed.tokens_per_s / _ROUTER_TOKENS_PER_S)
    if routers > scenario.config.router.replicas:
        notes.append(f"That rate takes about {routers} routers: set router.replicas, and put a load balancer in front.")
    if experts.workers and max(attention.workers, experts.workers) > _MAX_GROUP:
        notes.append(
            f"Each pair of workers has a link, which gets costly beyond {_MAX_GROUP} x {_MAX_GROUP} workers."
            " Try a plan for fewer nodes too."
        )
    return ["", *notes] if notes else []
