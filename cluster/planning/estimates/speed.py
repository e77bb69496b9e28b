"""Estimating the time of a workload's steps, if tokens choose experts uniformly and all workers' calls are merged."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from moesaic.cluster.config.schema import or_auto
from moesaic.cluster.planning.estimates.kernel_times import DeviceKernels
from moesaic.cluster.planning.estimates.link_times import LinkTimes
from moesaic.cluster.planning.estimates.memory import MemoryPlan
from moesaic.cluster.planning.estimates.queueing import Latency, Worker
from moesaic.cluster.planning.estimates.scenario import Scenario
from moesaic.cluster.planning.estimates.table_times import TableTimes
from moesaic.protos.contracts.settings import ELEMENT_BYTES, MAX_MICRO_BATCHES
from moesaic.workers.footprint import MAX_GRAPH_TOKENS
from moesaic.workers.models.layers.layer import Costs

_PROMPT_PARTS = 8


@dataclass(frozen=True)
class Speed:
    """The estimated speed and network traffic of a scenario, by the names that `moesaic plan --json` prints."""

    micro_batches: dict[str, int]  # in prefill and in decode
    network_bytes_per_token: int
    message_s: float  # for one call and its reply in decode, or 0 without links
    first_token_s: float  # the mean, from a request's arrival
    first_token_p95_s: float
    between_tokens_s: float
    tokens_per_s: float  # output tokens divided by the whole time, prefill included
    decode_tokens_per_s: float


def streaming_s(scenario: Scenario, memory: MemoryPlan) -> float:
    """How long one step's dense layers take to load. A node's attention workers share its disk."""
    constants = scenario.hardware.constants
    times_s = [0.0]
    if "ssd" in memory.streamed:
        times_s.append(memory.streamed["ssd"] * scenario.workers_per_node(scenario.attention) / constants["disk_rate"])
    if memory.streamed and scenario.attention.device == "cuda":
        times_s.append(sum(memory.streamed.values()) / constants["upload_rate"])
    return max(times_s)


class SpeedEstimator:
    """The formulas for a scenario's times. `tiers` gives the bytes of a worker's experts in each tier."""

    def __init__(
        self,
        scenario: Scenario,
        tiers: Mapping[str, int],
        streaming_s: float = 0.0,
        table_tiers: Mapping[str, int] | None = None,
    ) -> None:
        """`streaming_s` is the time for which each step loads dense layers."""
        self._tables = TableTimes(scenario, table_tiers or {})
        self._scenario = scenario
        self._streaming_layer_s = streaming_s / scenario.sizes.timed_layers
        self._sizes = sizes = scenario.sizes
        self._spec = spec = sizes.spec
        constants = scenario.hardware.constants
        kernels = scenario.kernels(scenario.attention)
        self._mixers = _MixerTimes(scenario, kernels)
        self._dense = kernels.dense()
        self._head = kernels.head()
        is_on_gpu = scenario.attention.device == "cuda"
        self._fixed_layer_s = constants["gpu_layer_s" if is_on_gpu else "cpu_layer_s"]
        self._host_step_s = constants["python_step_s"] + (0 if is_on_gpu else constants["cpu_report_s"])
        self._host_sequence_s = constants["python_sequence_s"]
        is_one_graph = scenario.link == "ipc" if scenario.experts.workers else tiers.keys() <= {"hbm"}
        has_pauses = streaming_s or self._tables.pauses
        self._can_run_ahead = is_on_gpu and is_one_graph and scenario.config.attention.cuda_graphs and not has_pauses
        self._attention_per_device = scenario.workers_per_device(scenario.attention)
        self._expert_workers = scenario.experts.workers
        self._shares_cores = scenario.shares_cores
        self._callers = min(scenario.attention.workers, math.ceil(scenario.workload.concurrency / scenario.groups))
        experts = _ExpertTimes(scenario, tiers) if spec.routed_layers else None
        self._experts_s = experts.layer_s if experts else lambda rows: 0.0
        shares_source = not self._expert_workers or ("ssd" in tiers and not scenario.spans_nodes)
        self._fetching_s = experts.fetching_s if experts and shares_source else lambda rows: 0.0
        self._links = LinkTimes(scenario, self._callers) if self._expert_workers and experts else None
        self._head_elements = spec.vocab_size * spec.width

    @classmethod
    def of(cls, scenario: Scenario, memory: MemoryPlan) -> Self:
        return cls(scenario, memory.tiers, streaming_s(scenario, memory), memory.table_tiers)

    def worker(self) -> Worker:
        """The busiest attention worker, as a queue sees it."""
        scenario = self._scenario
        _, prompt, output = scenario.workload
        return Worker(lambda *rows: self._step(*rows)[0], scenario.batch_tokens, scenario.sequences, prompt, output)

    def burst_tokens_per_s(self) -> float:
        """For requests that arrive at once, are prefilled in equal steps, and are then decoded together."""
        scenario = self._scenario
        output = scenario.workload.output_tokens
        prefill_steps, prefill_rows = self._burst_prefill()
        decode_s, _ = self._step(0, scenario.sequences)
        prefill_s, _ = self._step(prefill_rows, 0)
        return scenario.running * output / (prefill_steps * prefill_s + (output - 1) * decode_s)

    def speed(self, latency: Latency, tokens_per_s: float, decoding: float) -> Speed:
        """`decoding` counts the sequences that all attention workers decode at once."""
        sequences = math.ceil(decoding / self._scenario.attention_workers)
        decode_s, in_decode = self._step(0, sequences)
        links = self._links
        to_experts_bytes = round(self._spec.moe_layer_count * links.token_bytes) if links else 0
        return Speed(
            micro_batches={"prefill": self._step(self._burst_prefill()[1], 0)[1], "decode": in_decode},
            network_bytes_per_token=to_experts_bytes + self._tables.network_bytes_per_token,
            message_s=links.round_trip_s(sequences / in_decode) if links else 0,
            **latency._asdict(),
            tokens_per_s=tokens_per_s,
            decode_tokens_per_s=decoding / decode_s,
        )

    def _burst_prefill(self) -> tuple[int, float]:
        """The steps that prefill all running sequences, and the rows in each."""
        tokens = self._scenario.sequences * self._scenario.workload.prompt_tokens
        steps = math.ceil(tokens / self._scenario.batch_tokens)
        return steps, tokens / steps

    def _step(self, prompt_rows: float, decoding: float) -> tuple[float, int]:
        """The seconds that a step takes, and the number of micro-batches that makes it shortest."""
        rows = prompt_rows + decoding
        prompts = prompt_rows / self._scenario.workload.prompt_tokens
        attending_s = self._mixers.layer_s(prompt_rows, decoding)

        given = self._scenario.config.exchange.micro_batches
        most = max(min(or_auto(given, MAX_MICRO_BATCHES), int(rows)), 1) if self._links else 1
        counts = range(1 if given == "auto" else most, most + 1)
        layer_s, micro_batches = min((self._layer_s(rows / own, attending_s / own, own), own) for own in counts)
        if self._streaming_layer_s:  # it runs beside the computation, but may share a disk or a bus with the experts
            layer_s = max(layer_s, self._streaming_layer_s + self._fetching_s(rows))
        sequences = prompts + decoding
        head_bytes = self._head_elements * ELEMENT_BYTES[self._sizes.weights.dtype]
        head_flops = 2 * self._head_elements * self._head.computed_rows(sequences)
        head_s = self._head.time_s(head_bytes, head_flops) * self._attention_per_device
        layers_s = self._sizes.timed_layers * layer_s + self._tables.step_s(rows)
        host_s = self._host_step_s + sequences * self._host_sequence_s
        is_graph = not prompt_rows and decoding <= MAX_GRAPH_TOKENS
        runs_ahead = self._can_run_ahead and is_graph
        return head_s + (max(layers_s, host_s) if runs_ahead else layers_s + host_s), micro_batches

    def _layer_s(self, rows: float, attending_s: float, micro_batches: int) -> float:
        """The time of a layer for all micro-batches of a step. The arguments and the times in between are for one."""
        dense_flops = 2 * self._sizes.layer_elements * self._dense.computed_rows(rows)
        dense_s = self._dense.time_s(self._sizes.layer_bytes, dense_flops)
        attention_s = (dense_s + attending_s) * self._attention_per_device + self._fixed_layer_s
        links = self._links
        if not links:
            return attention_s + self._experts_s(rows)
        attention_s += links.attention_s(rows)
        passes = links.passes(rows)
        experts_s = passes * self._experts_s(rows * self._callers / passes) + links.experts_s(rows)
        computing_s = attention_s + experts_s if self._shares_cores else max(attention_s, experts_s)
        in_turn_s = attention_s + experts_s + links.waited_s(rows, experts_s)
        return max(in_turn_s, micro_batches * computing_s, micro_batches * links.busy_s(rows))


class _MixerTimes:
    """The time of a layer's attention and recurrence, without their matrices."""

    def __init__(self, scenario: Scenario, kernels: DeviceKernels) -> None:
        sizes = scenario.sizes
        _, prompt, output = scenario.workload
        self._prompt_tokens = prompt
        attention = kernels.attention()
        # Windows and selections stop a cost from growing, so the middle of a prompt does not give its mean.
        samples = [sizes.attention_costs(prompt * (part + 0.5) / _PROMPT_PARTS) for part in range(_PROMPT_PARTS)]
        in_prefill = Costs(*map(statistics.fmean, zip(*samples, strict=True)))
        read_bytes, flops = sizes.attention_costs(prompt + output / 2)
        heads = sizes.heads_sharing_keys
        in_decode = Costs(read_bytes, flops * (attention.computed_rows(heads) / heads))
        self._kinds = [(attention, in_prefill, in_decode)]
        if sizes.spec.cache.has_states:
            costs = Costs(*sizes.recurrence_costs)
            self._kinds.append((kernels.recurrence(), costs, costs))

    def layer_s(self, prompt_rows: float, decoding: float) -> float:
        prompts = max(prompt_rows / self._prompt_tokens, 1) if prompt_rows else 0
        total_s = 0.0
        for kernel, in_prefill, in_decode in self._kinds:
            read_bytes = decoding * in_decode.cache_bytes + prompts * in_prefill.cache_bytes
            total_s += kernel.time_s(read_bytes, decoding * in_decode.flops + prompt_rows * in_prefill.flops)
        return total_s


class _ExpertTimes:
    """The time of a layer's experts in one group. It waits for the device that happens to get the most work."""

    def __init__(self, scenario: Scenario, tiers: Mapping[str, int]) -> None:
        constants = scenario.hardware.constants
        pool = scenario.pools.with_experts
        per_device = scenario.workers_per_device(pool)
        self._spec = spec = scenario.sizes.spec
        self._expert_elements = spec.moe.activation.matrices * spec.expert_row_width * spec.expert_width
        self._kernel = scenario.kernels(pool).experts()
        # Expert workers that are bound cannot use each other's cores, so each part of a node is a slower device.
        self._parts = min(scenario.numa_use(pool).parts, max(scenario.experts.workers, 1))
        self._devices = max(max(scenario.experts.workers, 1) / per_device, 1) * self._parts
        self._expert_bytes = max(scenario.sizes.weights.expert_bytes)
        # Each colocated worker on a device runs its own experts, and so does each group.
        self._passes = math.ceil(per_device / max(scenario.experts.workers, 1)) * self._parts
        shares = {tier: size / scenario.experts_share_bytes for tier, size in tiers.items()}
        disk_readers = scenario.workers_per_node(pool) / per_device
        disk_s = shares["ssd"] * disk_readers / constants["disk_rate"] if "ssd" in shares else 0
        upload_s = (1 - shares["hbm"]) / constants["upload_rate"] if shares.get("hbm", 1) < 1 else 0
        self._fetch_byte_s = max(disk_s, upload_s)

    def layer_s(self, rows: float) -> float:
        spec = self._spec
        used_experts = self._used_experts(rows)
        pairs = self._on_busiest_device(rows * spec.top_k, 1 / self._devices)
        read_bytes = self._passes * used_experts * self._expert_bytes
        flops = self._passes * 2 * self._kernel.computed_pairs(pairs, used_experts) * self._expert_elements
        return max(self._kernel.time_s(read_bytes, flops), read_bytes * self._fetch_byte_s)

    def fetching_s(self, rows: float) -> float:
        """The time that lower tiers take to deliver a layer's experts."""
        return self._passes * self._used_experts(rows) * self._expert_bytes * self._fetch_byte_s

    def _used_experts(self, rows: float) -> float:
        spec = self._spec
        held = math.ceil(spec.experts / self._devices)
        return self._on_busiest_device(held, 1 - (1 - spec.top_k / spec.experts) ** rows)

    def _on_busiest_device(self, trials: float, chance: float) -> float:
        spread = math.sqrt(2 * math.log(self._devices) * trials * chance * (1 - chance))
        return min(trials * chance + spread, trials)
