"""The cluster's Prometheus metrics: one registry in the router, fed by workers' reports."""

import itertools
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.contracts.kv_blocks import kv_usage
from moesaic.protos.worker_pb2 import Load, Step

OUTCOMES = ("stop", "length", "cancelled", "invalid", "unauthenticated", "overloaded", "unavailable", "error")

# At most a third apart, since an alert is to tell a quantile from 1.2 times its target.
_SECONDS = [float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 1.2, 1.5, 2, 2.4, 3, 4, 5, 6, 7.5)]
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
_POOL_METRICS = {
    "wanted": (GaugeMetricFamily, "Workers that should serve."),
    "min": (GaugeMetricFamily, "The autoscaler's lower bound."),
    "max": (GaugeMetricFamily, "The autoscaler's upper bound."),
    "without_node": (GaugeMetricFamily, "Workers that no node has room for."),
    "lost": (CounterMetricFamily, "Workers that were lost, or failed to start."),
    "grown": (CounterMetricFamily, "Decisions to grow."),
    "shrunk": (CounterMetricFamily, "Decisions to shrink."),
}
_SHARES = (0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 1)


class ControllerGauges(Collector):
    """What the controller last reported."""

    def __init__(self) -> None:
        self.status = StatusReply()
        self.expert_rows: list[list[float]] = []  # by layer and expert; too many for Prometheus

    def collect(self) -> Iterator[Metric]:
        yield from self._of_workers()
        yield from self._of_pools()

    def _of_pools(self) -> Iterator[Metric]:
        scaling = self.status.scaling
        workers = GaugeMetricFamily("moesaic_workers", "Workers in each state.", labels=["role", "state"])
        for role, state in itertools.product(scaling.pools, ("starting", "standby", "ready", "draining")):
            workers.add_metric([role, state], sum((w.role, w.state) == (role, state) for w in self.status.workers))
        yield workers
        suspects = sum(bool(worker.suspect) for worker in self.status.workers)
        yield GaugeMetricFamily("moesaic_workers_suspect", "Workers that are silent or out of reach.", suspects)
        orphans = self.status.experts_without_holder
        yield GaugeMetricFamily("moesaic_experts_without_holder", "Experts whose holders are lost or silent.", orphans)
        for field, (kind, about) in _POOL_METRICS.items():
            metric = kind(f"moesaic_pool_{field}", about, labels=["role"])
            for role, pool in scaling.pools.items():
                metric.add_metric([role], getattr(pool, field))
            yield metric
        for name, about, value in (
            ("active", "1 while the autoscaler is on and not paused.", scaling.autoscaler == "on"),
            ("offered_qps", "Requests a second at all routers, refused ones included.", scaling.offered_qps),
            ("target_qps", "Requests a second for each attention worker.", scaling.target_qps),
        ):
            yield GaugeMetricFamily(f"moesaic_autoscaler_{name}", about, value)

    def _of_workers(self) -> Iterator[Metric]:
        busy = CounterMetricFamily("moesaic_expert_busy_seconds", "Time spent computing.", labels=["worker"])
        for worker in self.status.workers:
            if worker.role == "expert":
                busy.add_metric([worker.id], worker.busy_s)
        yield busy
        for field, (kind, about) in _TIER_METRICS.items():
            metric = kind(f"moesaic_tier_{field.replace('stall_s', 'stall_seconds')}", about, labels=["worker", "tier"])
            for worker in self.status.workers:
                for name, tier in worker.tiers.items():
                    metric.add_metric([worker.id, name], getattr(tier, field))
            yield metric
        for field, about in _GPU_GAUGES.items():
            family = GaugeMetricFamily(f"moesaic_gpu_{field}", about, labels=["worker"])
            for worker in self.status.workers:
                if worker.HasField("gpu") and (field != "utilization" or worker.gpu.HasField("utilization")):
                    family.add_metric([worker.id], getattr(worker.gpu, field))
            yield family


class Metrics:
    def __init__(self, total_load: Callable[[], Load], ready: Callable[[], bool]) -> None:
        self.offered = self.finished = 0  # requests, for the autoscaler
        self.registry = registry = CollectorRegistry()
        self.measured = ControllerGauges()
        registry.register(self.measured)

        def gauge(name: str, about: str, read: Callable[[], float]) -> None:
            Gauge(name, about, namespace="moesaic", registry=registry).set_function(read)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(name, about, labels, namespace="moesaic", registry=registry)

        def seconds(name: str, about: str) -> Histogram:
            return Histogram(f"{name}_seconds", about, namespace="moesaic", registry=registry, buckets=_SECONDS)

        gauge("ready", "1 while a token can be produced.", ready)
        gauge("num_requests_running", "Requests in a worker's batch.", lambda: total_load().running)
        gauge("num_requests_waiting", "Requests queued on a worker, or waiting for one.", lambda: total_load().waiting)
        gauge("kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1.", lambda: kv_usage(total_load()))

        self.requests = counter("requests", "Requests that have ended.", "outcome")
        for outcome in OUTCOMES:
            self.requests.labels(outcome)
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that reached a batch.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.prefix_queries = counter("prefix_cache_queries", "Prompt tokens that a prefix cache could have held.")
        self.prefix_hits = counter("prefix_cache_hits", "Prompt tokens found in a prefix cache.")
        self.interruptions = counter("interruptions", "Times that an answer lost its worker.")
        self.forwarded = counter("forwarded_requests", "Requests that the fallback took.")
        self._preemptions = counter("num_preemptions", "Times that a request gave up its KV blocks.")

        self.first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self.inter_token = seconds("inter_token_latency", "Between an answer's tokens.")
        self.queue_time = seconds("request_queue_time", "From reaching a worker to entering its batch.")
        self.total_time = seconds("e2e_request_latency", "From arrival to the last token.")
        self._batch_fill = Histogram(
            "batch_fill", "A step's tokens over its budget.", namespace="moesaic", registry=registry, buckets=_SHARES
        )

    @property
    def generated(self) -> float:
        return next(iter(self.generation_tokens.collect())).samples[0].value

    def observe_step(self, step: Step) -> None:
        self._batch_fill.observe(step.tokens / step.token_budget)
        self._preemptions.inc(step.preemptions)
