"""Showing a plan, as JSON or as text."""

import math
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from moesaic.cluster.config.schema import MAX_ROUTERS
from moesaic.cluster.layout.pool_sizes import PoolSize
from moesaic.cluster.planning.estimates.memory import plan_memory
from moesaic.cluster.planning.estimates.scenario import Scenario
from moesaic.cluster.planning.estimates.speed import SpeedEstimator, streaming_s
from moesaic.cluster.planning.goals import Plan, Traffic
from moesaic.cluster.planning.hardware.constants import Constant
from moesaic.cluster.planning.hardware.devices import MAX_NODES
from moesaic.cluster.planning.prefill_pool import PrefillAdvice, advise
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.wording import counted
from moesaic.workers.footprint import Footprint

_SHOWN_UNITS = {"s": (1e-6, "us"), "B/s": (1e9, "GB/s"), "FLOP/s": (1e12, "TFLOP/s")}


class Sizing(NamedTuple):
    """Some traffic, and the plan for the fewest nodes that serve it. There is none if `MAX_NODES` are too few."""

    traffic: Traffic
    smallest: Plan | None


def figures(plan: Plan, sizing: Sizing | None = None, prefill_workers: int = 0) -> dict[str, Any]:
    """What `--json` prints. Sizes are in bytes."""
    scenario = plan.scenario
    return {
        "estimated_from": scenario.hardware.origin,
        "weights": {
            "format": scenario.sizes.foretold.format_name or scenario.sizes.weights.dtype,
            "dense_bytes": scenario.sizes.weights.dense_bytes,
            "expert_bytes": scenario.sizes.weights.all_experts_bytes,
            "table_bytes": scenario.sizes.weights.all_tables_bytes,
        },
        "groups": scenario.groups,
        "attention": _pool_figures(plan, scenario.attention),
        "experts": _pool_figures(plan, scenario.experts),
        "prefill": advise(plan, prefill_workers)._asdict(),
        "link": scenario.link if scenario.experts.workers else None,
        "fp8_rows": bool(scenario.experts.workers and scenario.fp8_rows),
        "nodes_used": scenario.nodes,
        "idle_nodes": scenario.hardware.nodes - scenario.nodes,
        "idle_gpus": scenario.hardware.nodes * scenario.hardware.gpus - scenario.gpus,
        "tiers": plan.memory.tiers,
        "table_tiers": plan.memory.table_tiers,
        "streamed": plan.memory.streamed,
        "streaming_s": streaming_s(scenario, plan.memory),
        "host_memory_bytes": _host_memory_bytes(plan),
        **asdict(plan.speed),
        **_cost_figures(plan),
        **(_sizing_figures(plan, sizing) if sizing else {}),
        "constants": {name: constant._asdict() for name, constant in constants_of(scenario).items()},
    }


def describe(plan: Plan, sizing: Sizing | None = None, prefill_workers: int = 0) -> str:
    """What the command prints without `--json`."""
    rows = _scenario_rows(plan.scenario, sizing) | _memory_rows(plan) | _speed_rows(plan)
    rows["prefill pool"] = _describe_prefill(advise(plan, prefill_workers), bool(prefill_workers))
    if sizing:
        rows |= _sizing_rows(plan, sizing)
    width = max(map(len, rows))
    lines = [f"Estimates for {plan.scenario.config.model}, from {plan.scenario.hardware.origin}", ""]
    lines += [f"{title:<{width}}  {text}" for title, text in rows.items()]
    constants = describe_constants(constants_of(plan.scenario))
    return "\n".join([*lines, "", "The estimates rest on these constants:", constants, *_notes(plan)])


def constants_of(scenario: Scenario) -> dict[str, Constant]:
    """The constants that the scenario's estimates use. It estimates the scenario again, to see which are read."""
    constants = scenario.hardware.constants.changed({})
    scenario = replace(scenario, hardware=replace(scenario.hardware, constants=constants))
    SpeedEstimator.of(scenario, plan_memory(scenario))
    read_elsewhere = ["price", "router_rate", "pull_rate"]
    if scenario.gpus:
        read_elsewhere.append("gpu_reserve")
    if scenario.experts.workers and scenario.link == "nccl":
        read_elsewhere.append("nccl_link")
    return constants.those_read(also=read_elsewhere)


def describe_constants(constants: dict[str, Constant]) -> str:
    values = {name: _with_unit(constant.value, constant.unit) for name, constant in constants.items()}
    width = max(map(len, values.values()))
    return "\n".join(f"  {own.basis:<9}  {values[name]:<{width}}  {own.meaning}" for name, own in constants.items())


def describe_smallest(smallest: Plan | None) -> str:
    if not smallest:
        return f"no number of nodes up to {MAX_NODES:,} meets the target"
    hardware = smallest.scenario.hardware
    return (
        f"{hardware.nodes:,} x ({hardware.name}) for up to {_qps(smallest.max_qps)}, with"
        f" {_describe_pools(smallest.scenario)}; {_describe_cost(smallest)}"
    )


def _with_unit(value: float, unit: str) -> str:
    if unit == "B":
        return format_size(int(value))
    if unit.startswith("of "):
        return f"{value:.0%} {unit}"
    scale, shown_unit = _SHOWN_UNITS.get(unit, (1, unit))
    return f"{round(value / scale, 2):,g} {shown_unit}"


def _pool_figures(plan: Plan, pool: PoolSize) -> dict[str, Any]:
    memory = plan.memory.footprints.get(pool, Footprint({}, {}, 0))
    shown = {"workers": pool.workers, "device": pool.device, "host": memory.host, "gpu": memory.gpu}
    return shown | ({"numa_nodes": plan.scenario.numa_use(pool).width} if pool in _bound_pools(plan.scenario) else {})


def _bound_pools(scenario: Scenario) -> list[PoolSize]:
    binds = scenario.hardware.numa_nodes > 1 and scenario.config.bind_numa
    return [pool for pool in scenario.pools if binds and pool.workers and pool.device == "cpu"]


def _host_memory_bytes(plan: Plan) -> int:
    group_bytes = sum(pool.workers * sum(own.host.values()) for pool, own in plan.memory.footprints.items())
    return int(plan.scenario.hardware.constants["head_memory"]) + plan.scenario.groups * group_bytes


def _cost_figures(plan: Plan) -> dict[str, Any]:
    """Idle nodes are paid for too."""
    per_hour = plan.scenario.hardware.nodes * plan.scenario.hardware.price
    per_million = per_hour * 1e6 / 3600 / plan.speed.tokens_per_s if plan.speed.tokens_per_s else None
    return {"dollars_per_hour": per_hour, "dollars_per_million_tokens": per_million}


def _sizing_figures(plan: Plan, sizing: Sizing) -> dict[str, Any]:
    traffic, smallest = sizing
    limits = {name: limit_s if limit_s < math.inf else None for name, limit_s in traffic.target._asdict().items()}
    return {
        "target": {"qps": traffic.qps, **limits},
        "meets_target": traffic.is_met_by(plan.max_qps),
        "max_qps": plan.max_qps,
        "fewest": smallest and {"nodes": smallest.scenario.nodes, "max_qps": smallest.max_qps, **figures(smallest)},
    }


def _scenario_rows(scenario: Scenario, sizing: Sizing | None) -> dict[str, str]:
    hardware = scenario.hardware
    weights = scenario.sizes.weights
    concurrency, prompt, output = scenario.workload
    arrivals = "requests that arrive at random" if sizing else f"{counted(concurrency, 'request')} at once"
    format_name = scenario.sizes.foretold.format_name
    numbers = f"{format_name} weights in a {weights.dtype} model" if format_name else weights.dtype
    experts = f", {format_size(weights.all_experts_bytes)} of experts" if weights.all_experts_bytes else ""
    tables = f", {format_size(weights.all_tables_bytes)} of memory tables" if weights.all_tables_bytes else ""
    bound = [f"{scenario.numa_use(pool).width} for each {pool.role} worker" for pool in _bound_pools(scenario)]
    return {
        "model": f"{numbers}, {format_size(weights.dense_bytes)} dense{experts}{tables}",
        "hardware": f"{hardware.nodes} x ({hardware.name}, {format_size(hardware.host_memory_bytes)} of memory)",
        "workload": f"{arrivals}, each {prompt:,} tokens in and {output:,} out",
        "pools": _describe_pools(scenario),
    } | ({"NUMA nodes": ", ".join(bound)} if bound else {})


def _describe_pools(scenario: Scenario) -> str:
    attention, experts = scenario.pools
    expert_pool = f"{experts.workers} expert on {experts.device}" if experts.workers else "experts colocated"
    pools = f"{attention.workers} attention on {attention.device}"
    if scenario.sizes.spec.routed_layers or experts.workers:
        pools += f", {expert_pool}"
    return f"{scenario.groups} groups of {pools}" if scenario.groups > 1 else pools


def _describe_prefill(advice: PrefillAdvice, is_given: bool) -> str:
    verdict = f"not worth having: {advice.drawback}" if advice.drawback else "worth having"
    if advice.drawback and not is_given:
        return verdict
    return (
        f"{verdict}. With attention.workers={advice.attention_workers} and prefill.workers={advice.workers}, the"
        f" longest gap between tokens goes from {advice.longest_gap_s * 1e3:,.0f} to"
        f" {advice.longest_gap_with_pool_s * 1e3:,.0f} ms, at {advice.throughput_share:.0%} of the throughput"
    )


def _describe_cost(plan: Plan) -> str:
    per_hour, per_million = _cost_figures(plan).values()
    price = f"${per_hour:,.2f} an hour"
    return price if per_million is None else f"${per_million:,.3f} for a million output tokens, at {price}"


def _qps(rate: float) -> str:
    return f"{rate:,.0f} QPS" if rate >= 100 else f"{rate:.3g} QPS"


def _memory_rows(plan: Plan) -> dict[str, str]:
    rows = {}
    held = {"experts": plan.memory.tiers, "tables": plan.memory.table_tiers}
    names = {"experts": " and ".join(name for name, tiers in held.items() if tiers)}
    for pool, memory in plan.memory.footprints.items():
        for place, parts in (("GPU", memory.gpu), ("host", memory.host)):
            if parts:
                listed = ", ".join(f"{format_size(size)} {names.get(name, name)}" for name, size in parts.items())
                rows[f"{pool.role} worker, {place}"] = f"{format_size(sum(parts.values()))}: {listed}"
    if plan.memory.streamed:
        rows["dense layers that stream"] = (
            f"{_describe_tiers(plan.memory.streamed)} in every step, so no step takes less than"
            f" {streaming_s(plan.scenario, plan.memory) * 1e3:,.0f} ms"
        )
    rows |= {f"a worker's {name}": _describe_tiers(tiers) for name, tiers in held.items() if tiers}
    return rows | {"all host memory": format_size(_host_memory_bytes(plan))}


def _describe_tiers(tiers: dict[str, int]) -> str:
    return ", ".join(f"{format_size(size)} from {tier.upper()}" for tier, size in tiers.items())


def _speed_rows(plan: Plan) -> dict[str, str]:
    speed = plan.speed
    rows = {}
    if plan.scenario.experts.workers:
        rows["micro-batches"] = ", ".join(f"{count} in {phase}" for phase, count in speed.micro_batches.items())
        in_fp8 = ", with FP8 rows in the requests" if plan.scenario.fp8_rows else ""
        rows["network"] = f"{format_size(speed.network_bytes_per_token)} for a token{in_fp8}"
    if speed.message_s:
        rows["a message"] = f"{speed.message_s * 1e3:.2f} ms there and back on {plan.scenario.link}, in decode"
    rows["throughput"] = f"{speed.tokens_per_s:,.1f} output tokens/s; {speed.decode_tokens_per_s:,.1f} in decode alone"
    rows["latency"] = (
        f"{speed.first_token_s * 1e3:,.0f} ms to a first token ({speed.first_token_p95_s * 1e3:,.0f} ms at the 95th"
        f" percentile), {speed.between_tokens_s * 1e3:,.1f} ms between tokens"
    )
    rows["cost"] = f"{_describe_cost(plan)} (--price sets a node's)"
    return rows


def _sizing_rows(plan: Plan, sizing: Sizing) -> dict[str, str]:
    qps, (first_token_s, between_tokens_s) = sizing.traffic
    wanted = [_qps(qps)] if qps else []
    if first_token_s < math.inf:
        wanted.append(f"{first_token_s * 1e3:,g} ms to a first token at the 95th percentile")
    if between_tokens_s < math.inf:
        wanted.append(f"{between_tokens_s * 1e3:,g} ms between tokens")
    if not plan.max_qps:
        verdict = "no, not even for a request that comes alone, whose latency is given above"
    elif sizing.traffic.is_met_by(plan.max_qps):
        verdict = f"yes, up to {_qps(plan.max_qps)}; the figures above are for {_qps(qps or plan.max_qps)}"
    else:
        verdict = f"no, only up to {_qps(plan.max_qps)}; the figures above are for that rate"
    return {"target": ", ".join(wanted), "is it met": verdict, "fewest nodes": describe_smallest(sizing.smallest)}


def _notes(plan: Plan) -> list[str]:
    scenario = plan.scenario
    notes = _idle_notes(scenario)
    if scenario.experts.workers and scenario.config.exchange.link == "ipc" != scenario.link:
        notes.append("A group spans nodes, and between nodes ipc falls back to nccl. All links are estimated as nccl.")
    if len(plan.memory.tiers) > 1:
        notes.append(
            "The experts do not fit their first tier. Real routing is skewed, so expect more hits than this assumes."
        )
    routers = math.ceil(plan.speed.tokens_per_s / scenario.hardware.constants["router_rate"])
    if routers > MAX_ROUTERS:
        notes.append(
            f"That rate takes about {routers} routers, and a cluster has at most {MAX_ROUTERS}: divide the nodes among"
            f" {math.ceil(routers / MAX_ROUTERS)} clusters, and put a load balancer in front."
        )
    elif routers > scenario.config.router.replicas:
        notes.append(f"That rate takes about {routers} routers: set router.replicas, and put a load balancer in front.")
    return ["", *notes] if notes else []


def _idle_notes(scenario: Scenario) -> list[str]:
    nodes = scenario.hardware.nodes
    all_gpus = nodes * scenario.hardware.gpus
    notes = []
    if scenario.gpus < all_gpus:
        notes.append(f"{all_gpus - scenario.gpus:,} of the {all_gpus:,} GPUs stay idle, and count in the cost.")
    if scenario.nodes < nodes:
        names = f"Nodes {scenario.nodes + 1} to {nodes} stay" if nodes - scenario.nodes > 1 else f"Node {nodes} stays"
        notes.append(
            f"{names} idle, since no plan that was tried is faster with more than {scenario.nodes}. Keep idle"
            " nodes out of the Ray cluster, or `serve` spreads the workers over them."
        )
    bounds = scenario.config.autoscale
    is_bounded = scenario.attention.workers == bounds.attention.max or scenario.experts.workers == bounds.experts.max
    if notes and bounds.enabled and is_bounded:
        notes.append(
            f"autoscale.attention.max is {bounds.attention.max}, autoscale.experts.max is {bounds.experts.max} and"
            f" autoscale.groups.max is {bounds.groups.max}."
        )
    return notes
