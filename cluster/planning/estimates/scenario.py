"""One way to serve a workload on some hardware. Every estimate starts from one."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout.config_to_settings import AUTO_BATCH_TOKENS
from moesaic.cluster.layout.numa_nodes import numa_width
from moesaic.cluster.layout.pool_sizes import Pools, PoolSize
from moesaic.cluster.planning.estimates.kernel_times import DeviceKernels, NumaUse
from moesaic.cluster.planning.estimates.model_sizes import ModelSizes
from moesaic.cluster.planning.hardware.devices import FP8_CAPABILITY, Hardware
from moesaic.workers.kernels.formats import Quantization


class Workload(NamedTuple):
    """A number of equal requests that are open at once."""

    concurrency: int
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Scenario:
    """A model, a kind of node and a workload, with one choice of the groups and of how they lie on the nodes.

    No estimate reads how many nodes or GPUs the hardware has, so a scenario stays as fast when more are added.
    """

    config: Config
    sizes: ModelSizes
    hardware: Hardware
    workload: Workload
    pools: Pools  # of one group
    groups: int
    groups_per_node: Fraction  # below 1, a group spans nodes
    may_stream: bool = False  # whether "auto" lets dense layers stream if they do not fit

    @property
    def attention(self) -> PoolSize:
        return self.pools.attention

    @property
    def experts(self) -> PoolSize:
        return self.pools.experts

    @property
    def attention_workers(self) -> int:
        """Of all groups."""
        return self.groups * self.attention.workers

    @property
    def nodes(self) -> int:
        """Those that have a worker."""
        return math.ceil(self.groups / self.groups_per_node)

    @property
    def gpus(self) -> int:
        return self.groups * (self.attention.gpus + self.experts.gpus)

    @property
    def offered(self) -> int:
        """The requests that the busiest attention worker gets."""
        return math.ceil(self.workload.concurrency / self.attention_workers)

    @cached_property
    def sequences(self) -> int:
        """How many of those it runs at once. The plan raises any limit that the user has not set."""
        limits = self.config.attention
        offered = self.offered
        max_running = limits.max_running if "max_running" in limits.model_fields_set else offered
        return min(offered, max_running, or_auto(limits.max_batch_tokens, offered))

    @property
    def running(self) -> int:
        """The requests that all attention workers run at once. The others wait."""
        return min(self.workload.concurrency, self.sequences * self.attention_workers)

    @property
    def batch_tokens(self) -> int:
        auto_tokens = max(AUTO_BATCH_TOKENS[self.attention.device], self.sequences)
        return or_auto(self.config.attention.max_batch_tokens, auto_tokens)

    @property
    def share_bytes(self) -> int:
        """The size of one worker's experts and memory tables."""
        return self._share_of(self.sizes.weights.placed_bytes)

    @property
    def experts_share_bytes(self) -> int:
        """The same without the tables."""
        return self._share_of(self.sizes.weights.all_experts_bytes)

    @property
    def is_on_cpus(self) -> bool:
        return self.attention.device == self.experts.device == "cpu"

    @property
    def shares_cores(self) -> bool:
        """Whether the pools take turns on the same processors."""
        return self.is_on_cpus and self.per_node(self.attention.workers + self.experts.workers) > 1

    @property
    def spans_nodes(self) -> bool:
        """Whether some group has workers on more than one node."""
        return self.groups_per_node.denominator > 1

    @property
    def link(self) -> str:
        """The slowest kind of link in a group."""
        if self.is_on_cpus:
            auto_link = "tcp" if self.spans_nodes else "shm"
        else:
            auto_link = "nccl" if self.attention.device == self.experts.device else "gloo"
        link = or_auto(self.config.exchange.link, auto_link)
        return "nccl" if link == "ipc" and self.spans_nodes else link

    @property
    def fp8_rows(self) -> Quantization | None:
        """The form in which requests carry their rows, if that is FP8."""
        fp8 = self.sizes.fp8
        is_allowed = self.attention.device == self.experts.device and self.config.exchange.format == "exact"
        return fp8.of_fp8_rows if fp8 and is_allowed and self._rounds_to_fp8(self.attention) else None

    def kernels(self, pool: PoolSize) -> DeviceKernels:
        return DeviceKernels(self.hardware, pool.device, self.sizes, self._rounds_to_fp8(pool), self.numa_use(pool))

    def numa_use(self, pool: PoolSize) -> NumaUse:
        """How `serve` would bind the pool's workers to NUMA nodes."""
        nodes = self.hardware.numa_nodes if pool.device == "cpu" else 1
        if nodes == 1 or not self.config.bind_numa:
            return NumaUse(nodes, 1, 1)
        workers = self.workers_per_node(pool)
        width = numa_width(nodes, workers)
        parts = nodes // width
        return NumaUse(width, parts, workers / parts / math.ceil(workers / parts))

    def per_node(self, per_group: int) -> int:
        """The fullest node's part of something that each group has this many of, if it is spread evenly."""
        return math.ceil(per_group * self.groups_per_node.numerator / self.groups_per_node.denominator)

    def workers_per_node(self, pool: PoolSize) -> int:
        return self.per_node(pool.workers)

    def workers_per_device(self, pool: PoolSize) -> int:
        return 1 if pool.device == "cuda" else self.workers_per_node(pool)

    def _share_of(self, size_bytes: int) -> int:
        return math.ceil(size_bytes * self.config.experts.copies / max(self.experts.workers, 1))

    def _rounds_to_fp8(self, pool: PoolSize) -> bool:
        """Whether the pool's workers round rows to FP8 before they meet FP8 weights."""
        if self.config.activations != "auto":
            return self.config.activations == "fp8"
        has_fp8 = pool.device == "cuda" and (self.hardware.gpu_capability or (0, 0)) >= FP8_CAPABILITY
        return has_fp8 and self.sizes.weights.dtype != "float32"
