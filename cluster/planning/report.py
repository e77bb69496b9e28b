"""A plan as figures and as text."""

import math
from typing import Any

from moesaic.cluster.planning.memory import HEAD_BYTES, WorkerMemory
from moesaic.cluster.planning.search import Plan
from moesaic.cluster.user_io.byte_sizes import format_size

_ROUTER_TOKENS_PER_S = 12_000
_GROUP = 8  # workers of each pool, up to which a link for each pair is cheap


def figures(plan: Plan) -> dict[str, Any]:
    """What `--json` prints. Sizes are in bytes."""
    setup, speed, timing = plan.setup, plan.speed, plan.timing

    def pool(workers: int, device: str, memory: WorkerMemory | None) -> dict[str, Any]:
        return {"workers": workers, "device": device, **vars(memory or WorkerMemory())}

    pools = {
        "attention": pool(setup.attention.workers, setup.attention.device, plan.fit.attention),
        "experts": pool(setup.experts.workers, setup.experts.device, plan.fit.expert),
    }
    rows = setup.sequences / speed.decode.micro_batches
    return {
        "estimated_from": setup.hardware.origin,
        **pools,
        "tiers": plan.fit.tiers,
        "host_memory_bytes": HEAD_BYTES + sum(own["workers"] * sum(own["host"].values()) for own in pools.values()),
        "micro_batches": {"prefill": speed.prefill.micro_batches, "decode": speed.decode.micro_batches},
        "network_bytes_per_token": round(setup.shape.spec.moe_layer_count * timing.bytes_per_token()),
        "message_s": timing.message_s(rows) if setup.experts.workers else 0,
        "first_token_s": speed.first_token_s,
        "between_tokens_s": speed.decode.seconds,
        "tokens_per_s": speed.tokens_per_s,
        "decode_tokens_per_s": speed.decode_tokens_per_s,
        "dollars_per_million_tokens": setup.hardware.nodes * setup.hardware.price * 1e6 / 3600 / speed.tokens_per_s,
    }


def describe(plan: Plan) -> str:
    setup, hardware, shape, own = plan.setup, plan.setup.hardware, plan.setup.shape, figures(plan)
    concurrency, prompt, output = setup.workload
    experts = (
        f"{setup.experts.workers} expert on {setup.experts.device}" if setup.experts.workers else "experts colocated"
    )
    rows = [
        (
            "model",
            f"{shape.dtype}, {format_size(shape.dense_bytes)} dense, {format_size(shape.all_experts_bytes)} of experts",
        ),
        ("hardware", f"{hardware.nodes} x ({hardware.name}, {format_size(hardware.host.memory_bytes)} of memory)"),
        ("workload", f"{concurrency:,} requests at once, each {prompt:,} tokens in and {output:,} out"),
        ("pools", f"{setup.attention.workers} attention on {setup.attention.device}, {experts}"),
    ]
    for title, memory in (("attention worker", plan.fit.attention), ("expert worker", plan.fit.expert)):
        for place, parts in (("GPU", memory.gpu), ("host", memory.host)) if memory else ():
            if parts:
                listed = ", ".join(f"{format_size(size)} {name}" for name, size in parts.items() if size)
                rows.append((f"{title}, {place}", f"{format_size(sum(parts.values()))}: {listed}"))
    tiers = ", ".join(f"{format_size(size)} from {tier.upper()}" for tier, size in plan.fit.tiers.items())
    rows += [("a worker's experts", tiers), ("all host memory", format_size(own["host_memory_bytes"]))]
    if setup.experts.workers:
        rows += [
            ("micro-batches", "{prefill} in prefill, {decode} in decode".format(**own["micro_batches"])),
            ("network", f"{format_size(own['network_bytes_per_token'])} for a token"),
            ("a message", f"{own['message_s'] * 1e3:.2f} ms there and back, in decode"),
        ]
    price = f"${hardware.nodes * hardware.price:,.2f} an hour (--price sets a node's)"
    rows += [
        (
            "throughput",
            f"{own['tokens_per_s']:,.1f} output tokens/s; {own['decode_tokens_per_s']:,.1f} in decode alone",
        ),
        (
            "latency",
            f"{own['first_token_s'] * 1e3:,.0f} ms to a first token,"
            f" {own['between_tokens_s'] * 1e3:,.1f} ms between tokens",
        ),
        ("cost", f"${own['dollars_per_million_tokens']:,.3f} for a million output tokens, at {price}"),
    ]
    width = max(len(title) for title, _ in rows)
    lines = [f"Estimates for {setup.config.model}, from {hardware.origin}", ""]
    return "\n".join([*lines, *(f"{title:<{width}}  {text}" for title, text in rows), *_notes(plan)])


def _notes(plan: Plan) -> list[str]:
    notes, setup = [], plan.setup
    if len(plan.fit.tiers) > 1:
        notes.append(
            "The experts do not fit their first tier. Real routing is skewed, so expect more hits than this assumes."
        )
    bounds, all_gpus = setup.config.autoscale, setup.hardware.nodes * setup.hardware.gpus
    is_bounded = setup.attention.workers == bounds.attention.max or setup.experts.workers == bounds.experts.max
    if bounds.enabled and is_bounded and (idle_gpus := all_gpus - setup.attention.gpus - setup.experts.gpus):
        notes.append(
            f"{idle_gpus} of the {all_gpus} GPUs stay idle, and count in the cost: autoscale.attention.max is"
            f" {bounds.attention.max} and autoscale.experts.max is {bounds.experts.max}."
        )
    if (routers := math.ceil(plan.speed.tokens_per_s / _ROUTER_TOKENS_PER_S)) > setup.config.router.replicas:
        notes.append(f"That rate takes about {routers} routers: set router.replicas, and put a load balancer in front.")
    if setup.experts.workers and max(setup.attention.workers, setup.experts.workers) > _GROUP:
        notes.append(
            f"Each pair of workers has a link, which costs much beyond {_GROUP} x {_GROUP}: plan smaller groups too."
        )
    return ["", *notes] if notes else []
