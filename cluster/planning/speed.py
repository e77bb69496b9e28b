"""Estimating the time of a workload's steps, if tokens choose experts uniformly and all workers' calls are merged."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from moesaic.cluster.config.schema import or_auto
from moesaic.cluster.planning.queueing import Latency, Worker
from moesaic.cluster.planning.scenario import Scenario
from moesaic.protos.contracts.settings import ELEMENT_BYTES, MAX_MICRO_BATCHES
from moesaic.workers.exchange.protocol.payloads import Payloads

_PYTHON_PER_STEP_S = 300e-6  # to schedule, sample and report
_PYTHON_PER_SEQUENCE_S = 20e-6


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


class SpeedEstimator:
    """The formulas for a scenario's times. `tiers` gives the bytes of a worker's experts in each tier."""

    def __init__(self, scenario: Scenario, tiers: Mapping[str, int]) -> None:
        self._scenario = scenario
        self._sizes = sizes = scenario.sizes
        self._spec = spec = sizes.spec
        self._attention_device = scenario.hardware.device(scenario.attention.device)
        self._attention_per_device = scenario.workers_per_device(scenario.attention)
        self._expert_workers = scenario.experts.workers
        self._shares_cores = scenario.shares_cores
        self._callers = min(scenario.attention.workers, math.ceil(scenario.workload.concurrency / scenario.groups))
        _, prompt, output = scenario.workload
        self._prompt_costs = sizes.attention_costs(prompt / 2)
        self._decode_costs = sizes.attention_costs(prompt + output / 2)
        self._experts = _ExpertTimes(scenario, tiers)
        self._links = _LinkTimes(scenario, self._callers) if self._expert_workers else None
        self._head_elements = spec.vocab_size * spec.width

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
        return Speed(
            micro_batches={"prefill": self._step(self._burst_prefill()[1], 0)[1], "decode": in_decode},
            network_bytes_per_token=round(self._spec.moe_layer_count * links.token_bytes) if links else 0,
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
        device = self._attention_device
        rows = prompt_rows + decoding
        prompts = prompt_rows / self._scenario.workload.prompt_tokens
        read_bytes = decoding * self._decode_costs[0] + (max(prompts, 1) * self._prompt_costs[0] if prompts else 0)
        flops = decoding * self._decode_costs[1] + prompt_rows * self._prompt_costs[1]
        attending_s = math.hypot(read_bytes / device.bytes_per_s, flops / device.attention_flops_per_s)

        given = self._scenario.config.exchange.micro_batches
        most = max(min(or_auto(given, MAX_MICRO_BATCHES), int(rows)), 1) if self._links else 1
        counts = range(1 if given == "auto" else most, most + 1)
        layer_s, micro_batches = min((self._layer_s(rows / own, attending_s / own, own), own) for own in counts)
        sequences = prompts + decoding
        head_bytes = self._head_elements * ELEMENT_BYTES[self._sizes.weights.dtype]
        head_s = device.matmul_s(head_bytes, 2 * self._head_elements * sequences) * self._attention_per_device
        overhead_s = _PYTHON_PER_STEP_S + device.report_s + sequences * _PYTHON_PER_SEQUENCE_S
        return self._spec.moe_layer_count * layer_s + head_s + overhead_s, micro_batches

    def _layer_s(self, rows: float, attending_s: float, micro_batches: int) -> float:
        """The time of a layer for all micro-batches of a step. The arguments and the times in between are for one."""
        device = self._attention_device
        dense_s = device.matmul_s(self._sizes.layer_bytes, 2 * self._sizes.layer_elements * rows)
        attention_s = (dense_s + attending_s) * self._attention_per_device + device.layer_s
        links = self._links
        if not links:
            return attention_s + self._experts.layer_s(rows)
        attention_s += links.peers_called(rows) * links.message_s
        experts_s = self._experts.layer_s(rows * self._callers) + (self._callers - 1) * links.message_s
        computing_s = attention_s + experts_s if self._shares_cores else max(attention_s, experts_s)
        transfer_s = rows * links.token_s
        hidden_s = min(transfer_s * links.streamed_share, experts_s)
        in_turn_s = attention_s + experts_s + transfer_s - hidden_s
        return max(in_turn_s, micro_batches * computing_s, micro_batches * transfer_s)


class _ExpertTimes:
    """The time of a layer's experts in one group. It waits for the device that happens to get the most work."""

    def __init__(self, scenario: Scenario, tiers: Mapping[str, int]) -> None:
        hardware = scenario.hardware
        pool = scenario.pools.with_experts
        per_device = scenario.workers_per_device(pool)
        self._spec = scenario.sizes.spec
        self._device = hardware.device(pool.device)
        self._devices = max(max(scenario.experts.workers, 1) / per_device, 1)
        self._expert_bytes = max(scenario.sizes.weights.expert_bytes)
        # Each colocated worker on a device runs its own experts, and so does each group.
        self._passes = math.ceil(per_device / max(scenario.experts.workers, 1))
        shares = {tier: size / scenario.share_bytes for tier, size in tiers.items()}
        disk_s = shares.get("ssd", 0) * scenario.workers_per_node(pool) / per_device / hardware.disk_bytes_per_s
        upload_s = (1 - shares["hbm"]) / hardware.upload_bytes_per_s if "hbm" in shares else 0
        self._fetch_byte_s = max(disk_s, upload_s)

    def layer_s(self, rows: float) -> float:
        spec = self._spec
        held = math.ceil(spec.experts / self._devices)
        used_experts = self._on_busiest_device(held, 1 - (1 - spec.top_k / spec.experts) ** rows)
        pairs = self._on_busiest_device(rows * spec.top_k, 1 / self._devices)
        read_bytes = self._passes * used_experts * self._expert_bytes
        flops = self._passes * 2 * pairs * 3 * spec.width * spec.expert_width
        return max(self._device.matmul_s(read_bytes, flops), read_bytes * self._fetch_byte_s)

    def _on_busiest_device(self, trials: float, chance: float) -> float:
        spread = math.sqrt(2 * math.log(self._devices) * trials * chance * (1 - chance))
        return min(trials * chance + spread, trials)


class _LinkTimes:
    """The costs of an attention worker's links in one layer, when `callers` of its group have work."""

    def __init__(self, scenario: Scenario, callers: int) -> None:
        spec = scenario.sizes.spec
        self._workers = scenario.experts.workers
        held = spec.experts / self._workers
        self._chance_to_skip = math.prod(max(1 - held / (spec.experts - chosen), 0) for chosen in range(spec.top_k))

        payloads = Payloads(spec.width, spec.top_k, scenario.sizes.weights.dtype, scenario.config.exchange.format)
        is_exact = payloads.format == "exact"
        peers = self.peers_called(1)
        reply_bytes = (spec.top_k if is_exact else peers) * payloads.row_bytes
        self.token_bytes = peers * sum(field.size_bytes(1) for field in payloads.request_fields) + reply_bytes
        # One token's transfer, at whichever end of the links has more to move.
        self.token_s = self.token_bytes * max(callers / self._workers, 1) / _bytes_per_s(scenario)
        # The part of a transfer that travels while the experts compute.
        self.streamed_share = reply_bytes / self.token_bytes if scenario.link == "tcp" and is_exact else 0
        is_unrecorded = scenario.link in ("shm", "tcp") and not is_exact  # Python then handles each call, as on gloo
        self.message_s = scenario.hardware.message_s["gloo" if is_unrecorded else scenario.link]

    def peers_called(self, rows: float) -> float:
        """The expected number of expert workers that get at least one of these rows."""
        return float(self._workers * (1 - self._chance_to_skip**rows))

    def round_trip_s(self, rows: float) -> float:
        return self.message_s + rows * self.token_s / self.peers_called(rows)


def _bytes_per_s(scenario: Scenario) -> float:
    """The rate at which one worker's payloads travel."""
    hardware = scenario.hardware
    attention, experts = scenario.pools
    if scenario.is_on_cpus:
        sharers = scenario.per_node(attention.workers + experts.workers)
        return hardware.network_bytes_per_s / sharers if scenario.spans_nodes else math.inf
    if scenario.spans_nodes:
        sharers = scenario.per_node(attention.gpus + experts.gpus)
        return min(hardware.network_bytes_per_s / sharers, hardware.card_bytes_per_s)
    return hardware.gpu_link_bytes_per_s if attention.device == experts.device else hardware.upload_bytes_per_s
