"""A cluster's status, as text for the command line."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.admin_pb2 import Percentiles, StatusReply, TierStatus, WorkerStatus
from moesaic.protos.wording import counted

_SHOWN_DECISIONS = 5
_CONTROLLER_SILENT_S = 5


def describe_workers(workers: Sequence[WorkerStatus]) -> str:
    fields: tuple[str, ...] = ("id", "state", "node", "pid", "device", "kernels", "threads", "experts")
    fields += ("numa",) if any(worker.numa for worker in workers) else ()
    rows = [["worker", *fields[1:]], *([str(getattr(worker, field) or "-") for field in fields] for worker in workers)]
    if any(worker.HasField("group") for worker in workers):
        for row, group in zip(rows, ["group", *(str(worker.group) for worker in workers)], strict=True):
            row.insert(1, group)
    return _table(rows)


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def of_deployment(status: StatusReply, given: str) -> StatusReply:
    """The status as if the cluster had only the deployment with this id or name, or without either the default one."""
    own = next((own for own in status.deployments if given in ("", own.id, own.name)), None)
    if not own:
        return status
    part = StatusReply(
        workers=[worker for worker in status.workers if worker.deployment == own.id],
        scaling=own.scaling,
        groups=own.groups if own.HasField("groups") else None,
        experts_without_holder=own.experts_without_holder,
        controller=status.controller,
    )
    part.lost_routers.update(status.lost_routers)
    return part


def describe_deployments(status: StatusReply) -> str:
    """The counts and the times are those of the router that answered."""

    def times(own: Percentiles) -> str:
        return f"{own.p50_s * 1e3:,.0f} / {own.p99_s * 1e3:,.0f}" if own.p99_s else "-"

    rows = [
        ["deployment", "state", "share", "requests", "errors", "tokens out", "first token", "next token", "weights"]
    ]
    for own in status.deployments:
        usage = own.usage
        counts = [f"{count:,}" for count in (usage.requests, usage.errors, usage.completion_tokens)]
        latencies = times(usage.time_to_first_token), times(usage.time_per_token)
        weights = f"{own.source} ({own.quantization})" if own.quantization else own.source
        state = "no worker" if own.state == "serving" and not own.ready else own.state
        rows.append([own.id, state, f"{100 * own.share:.3g}%", *counts, *latencies, weights])
    has_times = any(own.usage.time_to_first_token.p99_s for own in status.deployments)
    return _table(rows) + (
        "\nOne router's requests. Times are the median and the 99th percentile, in ms." if has_times else ""
    )


def describe_links(workers: Iterable[WorkerStatus]) -> Iterator[str]:
    for worker in workers:
        for transport in sorted(set(worker.links.values())):
            peers = sorted(peer for peer, used in worker.links.items() if used == transport)
            yield f"{worker.id} to {', '.join(peers)}: {transport}"


def describe_tiers(workers: Iterable[WorkerStatus]) -> Iterator[str]:
    """Yield a line for each worker whose dense weights, experts or tables do not all fit its first tier."""
    for worker in workers:
        if (dense := worker.dense).streamed_layers:
            sources = {"DRAM": dense.dram_bytes, "SSD": dense.streamed_bytes - dense.dram_bytes}
            read = " and ".join(f"{format_size(size)} from {name}" for name, size in sources.items() if size)
            held = f"{format_size(dense.resident_bytes)} in memory"
            layers = counted(dense.streamed_layers, "layer")
            yield f"{worker.id}'s dense weights: {held}; every step waits for {layers}, {read}"
        if "ssd" in worker.tiers:
            yield f"{worker.id}'s experts: {_describe_places(worker.tiers)}"
        if worker.table_sections or "ssd" in worker.table_tiers:
            what = f"{worker.table_sections} sections of memory tables" if worker.table_sections else "memory tables"
            yield f"{worker.id}'s {what}: {_describe_places(worker.table_tiers)}"


def _describe_places(tiers: Mapping[str, TierStatus]) -> str:
    parts = []
    for name in (name for name in ("hbm", "dram") if name in tiers):
        tier = tiers[name]
        has_rate = "ssd" in tiers and tier.hits + tier.misses
        rate = f" ({tier.hits / (tier.hits + tier.misses):.0%} hits)" if has_rate else ""
        parts.append(f"{format_size(tier.resident_bytes)} in {name.upper()}{rate}")
    if "ssd" in tiers:
        parts.append("the rest on SSD" if parts else "all on SSD")
    return ", ".join(parts)


def describe_reuse(workers: Iterable[WorkerStatus]) -> Iterator[str]:
    """Yield a line for each KV tier of each worker, and for any drafts, help with long prompts and images."""
    for worker in workers:
        for name in (name for name in ("dram", "ssd") if name in worker.kv_tiers):
            tier = worker.kv_tiers[name]
            sizes = f"{format_size(tier.resident_bytes)} of {format_size(tier.budget_bytes)}"
            fault = f"; {tier.fault}" if tier.fault else ""
            yield f"{worker.id}'s KV tier in {name.upper()}: {sizes}, {tier.hit_tokens:,} tokens fetched{fault}"
        if drafted := worker.speculation.drafted_tokens:
            accepted = worker.speculation.accepted_tokens / drafted
            yield f"{worker.id}'s drafts ({worker.speculation.method}): {accepted:.0%} of {drafted:,} tokens accepted"
        if (split := worker.split).shared_tokens or split.shared_steps:
            shared = f"{split.shared_tokens:,} prompt tokens and {split.shared_steps:,} decode steps"
            yield f"{worker.id}'s helpers: {shared} shared, {split.lost_parts:,} parts lost"
        if asked := worker.prefill.asked_tokens:
            yield f"{worker.id}'s orders to the prefill pool: {asked:,} tokens, {worker.prefill.failures:,} failed"
        if encoded := worker.encoder.images:
            yield f"{worker.id}'s images: {encoded:,} encoded, {worker.encoder.cache_hits:,} more from its cache"


def describe_groups(status: StatusReply) -> Iterator[str]:
    """Yield a line for each state that some groups are in."""
    numbers = defaultdict[str, list[str]](list)
    for group in status.groups.members:
        numbers[group.state].append(str(group.number))
    for state, own in sorted(numbers.items()):
        yield f"Groups {', '.join(own)} are {state}." if len(own) > 1 else f"Group {own[0]} is {state}."


def describe_scaling(status: StatusReply) -> str:
    scaling = status.scaling
    subject = "Each group's" if status.HasField("groups") else "The"
    lines = [f"The autoscaler is {scaling.autoscaler}."]
    for role, pool in sorted(scaling.pools.items()) if scaling.autoscaler != "off" else ():
        if pool.wanted:
            standby = f", {pool.standby} on standby" if pool.standby else ""
            reason = f": {pool.reason}" if pool.reason else ""
            lines.append(f"{subject} {role} pool should have {pool.wanted} ({pool.min} to {pool.max}{standby}){reason}")
    if status.HasField("groups") and scaling.autoscaler != "off":
        count = status.groups.count
        reason = f": {count.reason}" if count.reason else ""
        lines.append(f"The number of groups should be {count.wanted} ({count.min} to {count.max}){reason}")
    for change in scaling.decisions[-_SHOWN_DECISIONS:]:
        when = time.strftime("%H:%M:%S", time.localtime(change.time_s))
        lines.append(f"{when}  {change.role} {change.before} to {change.after}: {change.reason}")
    return "\n".join(lines)


def describe_troubles(status: StatusReply) -> Iterator[str]:
    yield from (f"{worker.id} is suspect: {worker.suspect}" for worker in status.workers if worker.suspect)
    starting = defaultdict[str, list[str]](list)
    for worker in status.workers:
        if worker.activity:
            starting[worker.activity].append(worker.id)
    yield from (f"{', '.join(names)}: {activity}" for activity, names in starting.items())
    yield from sorted(status.lost_routers.values())
    for role, pool in sorted(status.scaling.pools.items()):
        if pool.last_loss:
            yield pool.last_loss
        if pool.without_node:
            lacking = counted(pool.without_node, f"more {role} worker")
            yield f"No node has room for {lacking}: Ray's autoscaler has been asked."
    if status.experts_without_holder:
        unheld = counted(status.experts_without_holder, "expert")
        yield f"No worker holds {unheld}, which must be read from the checkpoint."
    if status.controller.silent_s > _CONTROLLER_SILENT_S:
        yield f"The controller has been silent for {status.controller.silent_s:.0f} s, so this list may be out of date."


def describe_unsettled(status: StatusReply) -> str:
    """Return what keeps the pools and groups from the sizes that are wanted, or "" if they have them."""
    lines = []
    groups = status.groups.count.wanted or 1
    if status.HasField("groups") and [group.state for group in status.groups.members] != ["ready"] * groups:
        lines += [f"The number of groups should be {groups}.", *describe_groups(status)]
    for role, pool in sorted(status.scaling.pools.items()):
        states = Counter(worker.state for worker in status.workers if worker.role == role)
        if states["ready"] != pool.wanted * groups or states["draining"]:
            counts = ", ".join(f"{count} {state}" for state, count in sorted(states.items()))
            pools = f"The {role} pool" if groups == 1 else f"Together, the {groups} {role} pools"
            lines.append(f"{pools} should have {pool.wanted * groups}: {counts or 'none yet'}")
    return "\n".join([*lines, *describe_troubles(status)] if lines else [])


def describe_status(status: StatusReply) -> str:
    is_ready = status.ready and all(own.ready for own in status.deployments[:1])  # or only another model is
    state = "ready" if is_ready else "draining" if status.draining else "not ready"
    routers = [f"{own.id} on {own.node}: {own.grpc_address}, {own.http_address}" for own in status.routers]
    parts = {"": status}
    if len(status.deployments) > 1:
        parts = {f"{own.id}: ": of_deployment(status, own.id) for own in status.deployments}
    lines = [
        f"{status.model} ({status.quantization}): {state}" if status.quantization else f"{status.model}: {state}",
        f"{counted(status.requests_running, 'request')} running, {status.requests_waiting} waiting,"
        f" {status.kv_cache_usage:.0%} of the KV cache in use\n",
        *([describe_deployments(status) + "\n"] if len(parts) > 1 or status.rollouts else ()),
        describe_workers(status.workers),
        *(label + line for label, part in parts.items() for line in describe_groups(part)),
        *describe_tiers(status.workers),
        *describe_reuse(status.workers),
        *dict.fromkeys(line for part in parts.values() for line in describe_troubles(part)),
        *(f"{own.deployment}: {own.detail}" for own in status.rollouts[-1:] if own.state == "running"),
        *(f"{own.deployment} was not deployed: {own.detail}" for own in status.rollouts[-1:] if own.state == "failed"),
        *(routers if len(routers) > 1 else ()),
    ]
    for label, part in parts.items():
        if part.scaling.decisions or part.scaling.autoscaler in ("on", "paused"):
            lines += ["", label + describe_scaling(part)]
    return "\n".join(lines)
