"""Estimating the time of a step's lookups in memory tables, if addresses are uniform and nothing overlaps a lookup."""

from collections.abc import Mapping

from moesaic.cluster.planning.estimates.scenario import Scenario
from moesaic.protos.contracts.settings import ELEMENT_BYTES

_ADDRESS_BYTES = 4
_SECTOR_BYTES = 4096  # a disk delivers whole ones


class TableTimes:
    """`tiers` gives the bytes of a worker's tables in each tier."""

    def __init__(self, scenario: Scenario, tiers: Mapping[str, int]) -> None:
        self.network_bytes_per_token = 0
        self.pauses = False  # whether a pass stops for its lookups, so that it is not one recording
        self._fixed_s = 0.0
        self._token_s = 0.0
        looked_up = [table for memory in scenario.sizes.spec.memories for table in memory.tables]
        if not looked_up:
            return
        constants = scenario.hardware.constants
        rows = sum(table.rows_per_token for table in looked_up)
        size_bytes = sum(table.rows_per_token * table.width for table in looked_up)
        size_bytes *= ELEMENT_BYTES[scenario.sizes.weights.dtype]
        shares = {tier: own_bytes / sum(tiers.values()) for tier, own_bytes in tiers.items()}
        workers = scenario.experts.workers
        is_on_gpu = scenario.attention.device == "cuda"

        self._token_s = size_bytes / constants["gpu_memory_rate" if is_on_gpu else "memory_rate"]
        self.pauses = bool(workers) or tiers.keys() != {"hbm" if is_on_gpu else "dram"}
        if self.pauses:
            self._fixed_s = len(looked_up) * max(workers, 1) * constants["lookup_s"]
        if self.pauses and is_on_gpu:
            self._token_s += size_bytes * (1 if workers else 1 - shares.get("hbm", 0)) / constants["upload_rate"]
        if "ssd" in shares:
            # A row that straddles two sectors takes both. All of a group's attention workers read from its disks.
            readers = scenario.workers_per_node(scenario.pools.with_experts)
            callers = scenario.attention.workers / workers if workers else 1
            read_bytes = shares["ssd"] * (size_bytes + rows * _SECTOR_BYTES) * readers * callers
            self._token_s += read_bytes / constants["disk_rate"]
            self._fixed_s += len(scenario.sizes.spec.memories) * constants["disk_latency_s"]
        if workers:
            self.network_bytes_per_token = size_bytes + rows * _ADDRESS_BYTES
        if workers and scenario.spans_nodes:
            sharers = scenario.workers_per_node(scenario.attention)
            self._token_s += self.network_bytes_per_token * sharers / constants["network_rate"]

    def step_s(self, tokens: float) -> float:
        return self._fixed_s + tokens * self._token_s
