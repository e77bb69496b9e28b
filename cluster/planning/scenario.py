"""One way to serve a workload on some hardware. Every estimate starts from one."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout.config_to_settings import AUTO_BATCH_TOKENS
from moesaic.cluster.layout.pool_sizes import Pools, PoolSize
from moesaic.cluster.planning.hardware import Hardware
from moesaic.cluster.planning.model_sizes import ModelSizes


class Workload(NamedTuple):
    """A number of equal requests that arrive at once."""

    concurrency: int
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Scenario:
    """A model, some hardware and a workload, with one choice of the pools' sizes."""

    config: Config
    sizes: ModelSizes
    hardware: Hardware
    workload: Workload
    pools: Pools

    @property
    def attention(self) -> PoolSize:
        return self.pools.attention

    @property
    def experts(self) -> PoolSize:
        return self.pools.experts

    @property
    def sequences(self) -> int:
        """How many the busiest attention worker runs at once. The plan raises any limit that the user has not set."""
        limits = self.config.attention
        offered = math.ceil(self.workload.concurrency / self.attention.workers)
        max_running = limits.max_running if "max_running" in limits.model_fields_set else offered
        return min(offered, max_running, or_auto(limits.max_batch_tokens, offered))

    @property
    def batch_tokens(self) -> int:
        auto_tokens = max(AUTO_BATCH_TOKENS[self.attention.device], self.sequences)
        return or_auto(self.config.attention.max_batch_tokens, auto_tokens)

    @property
    def share_bytes(self) -> int:
        """The size of one worker's experts."""
        with_copies_bytes = self.sizes.weights.all_experts_bytes * self.config.experts.copies
        return math.ceil(with_copies_bytes / max(self.experts.workers, 1))

    @property
    def shares_cores(self) -> bool:
        """Whether the pools take turns on the same processors."""
        on_cpus = self.attention.device == self.experts.device == "cpu"
        return on_cpus and self.attention.workers + self.experts.workers > self.hardware.nodes

    def workers_per_node(self, pool: PoolSize) -> int:
        """How many of a pool's workers the fullest node has, if they are spread evenly."""
        return math.ceil(pool.workers / self.hardware.nodes)

    def workers_per_device(self, pool: PoolSize) -> int:
        return 1 if pool.device == "cuda" else self.workers_per_node(pool)
