"""One way to serve a workload on some hardware: all that the estimates start from."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout.pool_sizes import BATCH_TOKENS, Pool
from moesaic.cluster.planning.hardware import Hardware
from moesaic.cluster.planning.model_sizes import ModelSizes


class Workload(NamedTuple):
    concurrency: int
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Scenario:
    config: Config
    shape: ModelSizes
    hardware: Hardware
    workload: Workload
    attention: Pool
    experts: Pool  # without workers if they are colocated

    @property
    def holders(self) -> Pool:
        """The pool that has the experts."""
        return self.experts if self.experts.workers else self.attention

    @property
    def sequences(self) -> int:
        """That the busiest attention worker runs at once. The plan raises the limits that the user has not set."""
        own, offered = self.config.attention, math.ceil(self.workload.concurrency / self.attention.workers)
        most = own.max_running if "max_running" in own.model_fields_set else offered
        return min(offered, most, or_auto(own.max_batch_tokens, offered))

    @property
    def running(self) -> int:
        """On all of them. Further requests wait."""
        return min(self.workload.concurrency, self.sequences * self.attention.workers)

    @property
    def batch_tokens(self) -> int:
        return or_auto(self.config.attention.max_batch_tokens, max(BATCH_TOKENS[self.attention.device], self.sequences))

    @property
    def share_bytes(self) -> int:
        """Of one worker's experts."""
        copies, workers = (self.config.experts.copies, self.experts.workers) if self.experts.workers else (1, 1)
        return math.ceil(self.shape.all_experts_bytes * copies / workers)

    @property
    def shares_cores(self) -> bool:
        """Whether the pools take turns on the same processors."""
        on_cpus = self.attention.device == self.experts.device == "cpu"
        return on_cpus and self.attention.workers + self.experts.workers > self.hardware.nodes

    def on_a_node(self, pool: Pool) -> int:
        return math.ceil(pool.workers / self.hardware.nodes)
