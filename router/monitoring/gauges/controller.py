"""The metrics about workers and pools, which come from the controller's reports."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moesaic.protos.admin_pb2 import StatusReply, WorkerStatus
from moesaic.protos.contracts.roles import Role

_GPU_GAUGES = {
    "memory_used_bytes": "Memory in use on a worker's GPU.",
    "memory_total_bytes": "The memory of a worker's GPU.",
    "utilization": "Share of the time in which a worker's GPU ran a kernel, from 0 to 1.",
}
_TIER_METRICS = {
    "budget_bytes": (GaugeMetricFamily, "A tier's budget."),
    "resident_bytes": (GaugeMetricFamily, "The experts in a tier."),
    "hits": (CounterMetricFamily, "Uses of an expert that this tier was the first to hold."),
    "misses": (CounterMetricFamily, "Uses of an expert that came from a lower tier."),
    "read_bytes": (CounterMetricFamily, "Read from a tier to fill those above it."),
    "stall_s": (CounterMetricFamily, "Time that computing has waited for reads from a tier."),
    "prefetches": (CounterMetricFamily, "Loads into a tier that were started on a guess."),
    "prefetch_hits": (CounterMetricFamily, "Prefetches that were then used."),
}
_TABLE_TIER_METRICS = {
    "budget_bytes": (GaugeMetricFamily, "What a tier's budget leaves for memory tables."),
    "resident_bytes": (GaugeMetricFamily, "The rows of memory tables in a tier."),
    "hits": (CounterMetricFamily, "Rows that this tier was the first to hold."),
    "misses": (CounterMetricFamily, "Rows that came from a lower tier."),
    "read_bytes": (CounterMetricFamily, "Rows that came from the disk, or from expert workers."),
    "stall_s": (CounterMetricFamily, "Time spent waiting for those."),
}
_KV_TIER_METRICS = {
    "budget_bytes": (GaugeMetricFamily, "The budget of a node's KV tier."),
    "resident_bytes": (GaugeMetricFamily, "The blocks in a node's KV tier."),
    "hit_tokens": (CounterMetricFamily, "Tokens that were fetched from this tier instead of being computed."),
    "read_bytes": (CounterMetricFamily, "Fetched from a KV tier."),
    "written_bytes": (CounterMetricFamily, "Written to a KV tier, or sent to siblings."),
    "queued_blocks": (GaugeMetricFamily, "Blocks that wait to be written to a KV tier."),
    "damaged_blocks": (CounterMetricFamily, "Blocks that failed their check, and were deleted."),
}
_STORING_TIERS = ("dram", "ssd")
_TRAFFIC_FIELDS = ("hit_tokens", "read_bytes", "written_bytes")  # the only ones that the other tiers have
_FEATURE_COUNTERS = {  # by the part of a worker's status, which only workers with that feature have
    "speculation": {
        "drafted_tokens": "Tokens that were guessed, and checked in a step.",
        "accepted_tokens": "Guessed tokens that were right.",
    },
    "dense": {
        "read_bytes": "Dense layers that were loaded into the ring.",
        "stall_s": "Time that computing has waited for a dense layer.",
        "repacked_layers": "Dense layers that came from the checkpoint, for lack of a packed copy.",
    },
    "split": {
        "shared_tokens": "Tokens of a worker's prompts that its siblings computed.",
        "shared_steps": "Decode steps in which siblings attended with some of the heads.",
        "lost_parts": "Parts that a sibling was given and did not deliver.",
    },
    "prefill": {
        "asked_tokens": "Prompt tokens that an attention worker has asked the prefill pool for.",
        "failures": "Prompts of which the prefill pool delivered less than was asked for.",
        "delivered_tokens": "Prompt tokens that a prefill worker has delivered.",
        "busy_s": "Time that a prefill worker has spent computing.",
    },
    "encoder": {
        "images": "Images that an encoder worker has encoded.",
        "cache_hits": "Images whose rows an encoder worker already had.",
    },
}
POOL_METRICS = {
    "wanted": (GaugeMetricFamily, "Workers that should serve."),
    "min": (GaugeMetricFamily, "The autoscaler's lower bound."),
    "max": (GaugeMetricFamily, "The autoscaler's upper bound."),
    "without_node": (GaugeMetricFamily, "Workers that no node has room for."),
    "lost": (CounterMetricFamily, "Workers that were lost, or failed to start."),
    "grown": (CounterMetricFamily, "Decisions to grow."),
    "shrunk": (CounterMetricFamily, "Decisions to shrink."),
}
_GROUP_COUNT_METRICS = {
    "wanted": (GaugeMetricFamily, "Groups that should serve."),
    **{field: POOL_METRICS[field] for field in ("min", "max", "grown", "shrunk")},
}
WORKER_STATES = ("starting", "standby", "ready", "draining")


def _metric_name(part: str, field: str) -> str:
    return f"moesaic_{part}_{re.sub('_s$', '_seconds', field)}"


class ControllerGauges(Collector):
    """A Prometheus collector for the status that the controller last reported."""

    def __init__(self) -> None:
        self.status = StatusReply()
        self.expert_rows: list[list[float]] = []  # by layer and expert; too many for Prometheus

    def collect(self) -> Iterator[Metric]:
        yield from self._of_workers()
        yield from self._of_pools()
        if self.status.HasField("groups"):
            yield from self._of_groups()

    def _default_workers(self) -> list[WorkerStatus]:
        """The default deployment's workers. The status's own pools and groups are that deployment's."""
        status = self.status
        return [own for own in status.workers if not status.deployments or own.deployment == status.deployments[0].id]

    def _of_groups(self) -> Iterator[Metric]:
        members = self.status.groups.members
        groups = GaugeMetricFamily("moesaic_groups", "Groups in each state.", labels=["state"])
        for state in ("starting", "ready", "draining"):
            groups.add_metric([state], len([group for group in members if group.state == state]))
        yield groups
        for field, (kind, about) in _GROUP_COUNT_METRICS.items():
            yield kind(f"moesaic_groups_{field}", about, getattr(self.status.groups.count, field))
        counts = Counter((worker.group, worker.role, worker.state) for worker in self._default_workers())
        ready = GaugeMetricFamily("moesaic_group_ready", "1 while a group gets requests.", labels=["group"])
        workers = GaugeMetricFamily("moesaic_group_workers", "A group's workers.", labels=["group", "role", "state"])
        for group in members:
            ready.add_metric([str(group.number)], group.state == "ready")
            for role, state in itertools.product(self.status.scaling.pools, WORKER_STATES):
                workers.add_metric([str(group.number), role, state], counts[group.number, role, state])
        yield from (ready, workers)

    def _of_pools(self) -> Iterator[Metric]:
        scaling = self.status.scaling
        workers = GaugeMetricFamily("moesaic_workers", "Workers in each state.", labels=["role", "state"])
        counts = Counter((worker.role, worker.state) for worker in self._default_workers())
        for role, state in itertools.product(scaling.pools, WORKER_STATES):
            workers.add_metric([role, state], counts[role, state])
        yield workers
        for field, (kind, about) in POOL_METRICS.items():
            metric = kind(f"moesaic_pool_{field}", about, labels=["role"])
            for role, pool in scaling.pools.items():
                metric.add_metric([role], getattr(pool, field))
            yield metric
        suspects = sum(1 for worker in self.status.workers if worker.suspect)
        for name, about, value in (
            ("workers_suspect", "Workers that are silent or out of reach.", suspects),
            ("experts_without_holder", "Experts whose holders are lost or silent.", self.status.experts_without_holder),
            ("autoscaler_active", "1 while the autoscaler is on and not paused.", scaling.autoscaler == "on"),
            ("autoscaler_offered_qps", "Requests a second at all routers, refused ones included.", scaling.offered_qps),
            ("autoscaler_target_qps", "Requests a second for each attention worker.", scaling.target_qps),
        ):
            yield GaugeMetricFamily(f"moesaic_{name}", about, value)

    def _of_workers(self) -> Iterator[Metric]:
        labels = ["worker", "group"] if self.status.HasField("groups") else ["worker"]

        def values(worker: WorkerStatus) -> list[str]:
            return [worker.id, str(worker.group)][: len(labels)]

        for role in (Role.EXPERT, Role.ENCODER):
            busy = CounterMetricFamily(f"moesaic_{role}_busy_seconds", "Time spent computing.", labels=labels)
            for worker in self.status.workers:
                if worker.role == role:
                    busy.add_metric(values(worker), worker.busy_s)
            yield busy
        for part, metrics in (("tier", _TIER_METRICS), ("table_tier", _TABLE_TIER_METRICS)):
            for field, (kind, about) in metrics.items():
                metric = kind(_metric_name(part, field), about, labels=[*labels, "tier"])
                for worker in self.status.workers:
                    for name, tier in getattr(worker, f"{part}s").items():
                        metric.add_metric([*values(worker), name], getattr(tier, field))
                yield metric
        for field, (kind, about) in _KV_TIER_METRICS.items():
            metric = kind(f"moesaic_kv_tier_{field}", about, labels=[*labels, "tier"])
            for worker in self.status.workers:
                for name, kv_tier in worker.kv_tiers.items():
                    if name in _STORING_TIERS or field in _TRAFFIC_FIELDS:
                        metric.add_metric([*values(worker), name], getattr(kv_tier, field))
            yield metric
        for part, counters in _FEATURE_COUNTERS.items():
            workers = [worker for worker in self.status.workers if worker.HasField(part)]
            for field, about in counters.items():
                counter = CounterMetricFamily(_metric_name(part, field), about, labels=labels)
                for worker in workers:
                    counter.add_metric(values(worker), getattr(getattr(worker, part), field))
                yield counter
        for field, about in _GPU_GAUGES.items():
            family = GaugeMetricFamily(f"moesaic_gpu_{field}", about, labels=labels)
            for worker in self.status.workers:
                if worker.HasField("gpu") and (field != "utilization" or worker.gpu.HasField("utilization")):
                    family.add_metric(values(worker), getattr(worker.gpu, field))
            yield family
