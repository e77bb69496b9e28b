"""Estimating the time of a workload's steps, if tokens choose experts uniformly and all workers' calls are merged."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from moesaic.cluster.config.schema import or_auto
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
    first_token_s: float  # for a request that comes alone
    between_tokens_s: float
    tokens_per_s: float  # output tokens divided by the whole time, prefill included
    decode_tokens_per_s: float


class SpeedEstimator:
    """The formulas for a scenario's times. `tiers` gives the bytes of a worker's experts in each tier."""

    def __init__(self, scenario: Scenario, tiers: Mapping[str, int]) -> None:
        self._scenario = scenario
        self._sizes = scenario.sizes
        self._spec = scenario.sizes.spec
        self._attention_device = scenario.hardware.device(scenario.attention.device)
        self._tiers = tiers

    def estimate(self) -> Speed:
        scenario = self._scenario
        sequences = scenario.sequences
        concurrency, prompt, output = scenario.workload
        prefill_steps = math.ceil(sequences * prompt / scenario.batch_tokens)
        prefill_s, in_prefill = self._step(sequences * prompt / prefill_steps, sequences / prefill_steps, prompt / 2)
        decode_s, in_decode = self._step(sequences, sequences, prompt + output / 2)
        chunks = math.ceil(prompt / scenario.batch_tokens)
        running = min(concurrency, sequences * scenario.attention.workers)  # the other requests wait
        has_links = scenario.experts.workers > 0
        rows = sequences / in_decode
        transfer_s = self._transfer_s(rows) / self._peers_called(rows) if has_links else 0
        return Speed(
            micro_batches={"prefill": in_prefill, "decode": in_decode},
            network_bytes_per_token=round(self._spec.moe_layer_count * self._link_bytes()) if has_links else 0,
            message_s=self._attention_device.message_s + transfer_s if has_links else 0,
            first_token_s=chunks * self._step(prompt / chunks, 1, prompt / 2)[0],
            between_tokens_s=decode_s,
            tokens_per_s=running * output / (prefill_steps * prefill_s + (output - 1) * decode_s),
            decode_tokens_per_s=running / decode_s,
        )

    def _step(self, rows: float, sequences: float, context: float) -> tuple[float, int]:
        """The seconds that a step takes, and the number of micro-batches that makes it shortest."""
        given = or_auto(self._scenario.config.exchange.micro_batches, None)
        allowed = [given] if given else range(1, MAX_MICRO_BATCHES + 1)
        counts = [count for count in allowed if count <= rows and self._scenario.experts.workers] or [1]
        layer_s, micro_batches = min((self._layer_s(rows, sequences, context, count), count) for count in counts)
        head_elements = self._spec.vocab_size * self._spec.width
        head_s = self._dense_s(head_elements * ELEMENT_BYTES[self._sizes.weights.dtype], head_elements, sequences)
        overhead_s = _PYTHON_PER_STEP_S + self._attention_device.report_s + sequences * _PYTHON_PER_SEQUENCE_S
        return self._spec.moe_layer_count * layer_s + head_s + overhead_s, micro_batches

    def _layer_s(self, step_rows: float, sequences: float, context: float, micro_batches: int) -> float:
        """The time of a layer for all micro-batches of a step. The times in between are for one micro-batch."""
        scenario = self._scenario
        sizes = self._sizes
        device = self._attention_device
        rows = step_rows / micro_batches
        kv_bytes, flops = sizes.attention_costs(context)
        reading_s = max(sequences, 1) / micro_batches * kv_bytes / device.bytes_per_s
        attending_s = math.hypot(reading_s, rows * flops / device.attention_flops_per_s)
        attention_s = self._dense_s(sizes.layer_bytes, sizes.layer_elements, rows) + device.layer_s
        attention_s += attending_s * scenario.workers_per_device(scenario.attention)
        if not scenario.experts.workers:
            return attention_s + self._experts_s(rows)
        attention_s += self._peers_called(rows) * device.message_s
        callers = min(scenario.attention.workers, scenario.workload.concurrency)
        experts_s = self._experts_s(rows * callers) + (callers - 1) * device.message_s
        computing_s = attention_s + experts_s if scenario.shares_cores else max(attention_s, experts_s)
        transfer_s = self._transfer_s(rows)
        return max(attention_s + experts_s + transfer_s, micro_batches * computing_s, micro_batches * transfer_s)

    def _dense_s(self, size_bytes: float, elements: float, rows: float) -> float:
        alone_s = self._attention_device.matmul_s(size_bytes, 2 * elements * rows)
        return alone_s * self._scenario.workers_per_device(self._scenario.attention)

    def _experts_s(self, rows: float) -> float:
        """A layer waits for the device that happens to get the most work."""
        scenario = self._scenario
        spec = self._spec
        hardware = scenario.hardware
        pool = scenario.pools.with_experts
        per_device = scenario.workers_per_device(pool)
        devices = max(max(scenario.experts.workers, 1) / per_device, 1)

        def on_busiest_device(trials: float, chance: float) -> float:
            spread = math.sqrt(2 * math.log(devices) * trials * chance * (1 - chance))
            return min(trials * chance + spread, trials)

        used_experts = on_busiest_device(math.ceil(spec.experts / devices), 1 - (1 - spec.top_k / spec.experts) ** rows)
        pairs = on_busiest_device(rows * spec.top_k, 1 / devices)
        passes = 1 if scenario.experts.workers else per_device  # each colocated worker runs its own experts
        read_bytes = passes * used_experts * max(self._sizes.weights.expert_bytes)
        flops = passes * 2 * pairs * 3 * spec.width * spec.expert_width
        computing_s = hardware.device(pool.device).matmul_s(read_bytes, flops)

        read_from = {tier: read_bytes * size / scenario.share_bytes for tier, size in self._tiers.items()}
        disk_s = read_from.get("ssd", 0) * scenario.workers_per_node(pool) / per_device / hardware.disk_bytes_per_s
        upload_s = (read_bytes - read_from["hbm"]) / hardware.upload_bytes_per_s if "hbm" in read_from else 0
        return max(computing_s, disk_s, upload_s)

    def _peers_called(self, rows: float) -> float:
        """The expected number of expert workers that get at least one of these rows."""
        workers = self._scenario.experts.workers
        spec = self._spec
        held = spec.experts / workers
        chance_to_skip = math.prod(max(1 - held / (spec.experts - chosen), 0) for chosen in range(spec.top_k))
        return float(workers * (1 - chance_to_skip**rows))

    def _link_bytes(self) -> float:
        """The bytes that one token's requests and replies take in one layer."""
        spec = self._spec
        payloads = Payloads(spec.width, spec.top_k, self._sizes.weights.dtype, self._scenario.config.exchange.format)
        peers = self._peers_called(1)
        reply_rows = spec.top_k if payloads.format == "exact" else peers
        return peers * sum(field.size_bytes(1) for field in payloads.request_fields) + reply_rows * payloads.row_bytes

    def _transfer_s(self, rows: float) -> float:
        """The time to move these rows, at whichever end of the links has more to move."""
        scenario = self._scenario
        hardware = scenario.hardware
        on_gpus = [pool.device == "cuda" for pool in scenario.pools]
        if hardware.nodes > 1:
            rate = hardware.network_bytes_per_s / (hardware.gpus if any(on_gpus) else 1)
        elif any(on_gpus):
            rate = hardware.gpu_link_bytes_per_s if all(on_gpus) else hardware.upload_bytes_per_s
        else:
            return 0  # the workers use shared memory
        return rows * self._link_bytes() * max(scenario.attention.workers / scenario.experts.workers, 1) / rate
