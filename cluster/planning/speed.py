"""The time of a workload's steps. Routing is taken to be uniform, and attention workers' calls to meet."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from moesaic.cluster.config.schema import or_auto
from moesaic.cluster.layout.pool_sizes import Pool
from moesaic.cluster.planning.scenario import Scenario
from moesaic.protos.contracts.settings import MAX_MICRO_BATCHES

_MICRO_BATCHES = range(1, MAX_MICRO_BATCHES + 1)
_STEP_S, _TOKEN_S = 300e-6, 20e-6  # in Python: to plan, sample and report


class Step(NamedTuple):
    seconds: float
    micro_batches: int


@dataclass(frozen=True)
class Speed:
    prefill: Step
    decode: Step
    first_token_s: float  # of a request that comes alone
    tokens_per_s: float  # output tokens over all the time, prefill included
    decode_tokens_per_s: float


class Timing:
    def __init__(self, setup: Scenario, tiers: Mapping[str, int]) -> None:
        self._setup, self._shape, self._spec, self._hardware = setup, setup.shape, setup.shape.spec, setup.hardware
        self._tiers = tiers

    def speed(self) -> Speed:
        setup, (_, prompt, output) = self._setup, self._setup.workload
        steps = math.ceil(setup.sequences * prompt / setup.batch_tokens)
        prefill = self._step(setup.sequences * prompt / steps, setup.sequences / steps, prompt / 2)
        decode = self._step(setup.sequences, setup.sequences, prompt + output / 2)
        chunks = math.ceil(prompt / setup.batch_tokens)
        first_token_s = chunks * self._step(prompt / chunks, 1, prompt / 2).seconds
        total_s = steps * prefill.seconds + (output - 1) * decode.seconds
        return Speed(prefill, decode, first_token_s, setup.running * output / total_s, setup.running / decode.seconds)

    def bytes_per_token(self) -> float:
        """Out and back, in one layer."""
        return sum(self._payload_bytes())

    def message_s(self, rows: float) -> float:
        """One call and its reply."""
        return self._hardware.device(self._setup.attention.device).message_s + self._transfer_s(rows) / self._peers(
            rows
        )

    def _step(self, rows: float, sequences: float, context: float) -> Step:
        setup, shape = self._setup, self._shape
        given = or_auto(setup.config.exchange.micro_batches, None)
        counts = [count for count in ([given] if given else _MICRO_BATCHES) if count <= rows and setup.experts.workers]
        layer_s, count = min((self._layer_s(rows, sequences, context, count), count) for count in counts or [1])
        head_s = self._dense_s(shape.head_elements * shape.element_bytes, shape.head_elements, sequences)
        fixed_s = _STEP_S + self._hardware.device(setup.attention.device).report_s
        return Step(self._spec.moe_layer_count * layer_s + head_s + fixed_s + sequences * _TOKEN_S, count)

    def _layer_s(self, rows: float, sequences: float, context: float, count: int) -> float:
        setup, shape, device = self._setup, self._shape, self._hardware.device(self._setup.attention.device)
        rows, sequences, context = rows / count, sequences / count, shape.seen(context)
        attending_s = math.hypot(
            max(sequences, 1 / count) * context * shape.kv_bytes / device.bytes_per_s,
            rows * context * self._spec.layers[0].mixer.pair_flops / device.attention_flops_per_s,
        )
        own_s = self._dense_s(shape.layer_bytes, shape.layer_elements, rows) + device.layer_s
        own_s += attending_s * self._crowding(setup.attention)
        if not setup.experts.workers:
            return own_s + self._experts_s(rows)
        own_s += self._peers(rows) * device.message_s
        callers = min(setup.attention.workers, setup.workload.concurrency)
        experts_s = self._experts_s(rows * callers) + (callers - 1) * device.message_s
        computing_s = own_s + experts_s if setup.shares_cores else max(own_s, experts_s)
        transfer_s = self._transfer_s(rows)
        return max(own_s + experts_s + transfer_s, count * computing_s, count * transfer_s)

    def _dense_s(self, size_bytes: float, elements: float, rows: float) -> float:
        pool = self._setup.attention
        return self._hardware.device(pool.device).product_s(size_bytes, 2 * elements * rows) * self._crowding(pool)

    def _crowding(self, pool: Pool) -> int:
        """How many workers of the pool share one device."""
        return 1 if pool.device == "cuda" else self._setup.on_a_node(pool)

    def _experts_s(self, rows: float) -> float:
        """A layer waits for the device that chance has given the most."""
        setup, shape, spec, hardware, pool = self._setup, self._shape, self._spec, self._hardware, self._setup.holders
        workers = max(setup.experts.workers, 1)
        devices = max(workers / self._crowding(pool), 1)

        def busiest(trials: float, chance: float) -> float:
            spread = math.sqrt(2 * math.log(devices) * trials * chance * (1 - chance))
            return min(trials * chance + spread, trials)

        used = busiest(math.ceil(spec.experts / devices), 1 - (1 - spec.top_k / spec.experts) ** rows)
        pairs = busiest(rows * spec.top_k, 1 / devices)
        copies = 1 if setup.experts.workers else self._crowding(pool)
        read_bytes = copies * used * shape.expert_bytes
        computing_s = hardware.device(pool.device).product_s(read_bytes, copies * 2 * pairs * shape.expert_elements)
        missed = {tier: read_bytes * size / setup.share_bytes for tier, size in self._tiers.items()}
        disk_s = missed.get("ssd", 0) * setup.on_a_node(pool) / self._crowding(pool) / hardware.disk_bytes_per_s
        upload_s = (read_bytes - missed["hbm"]) / hardware.upload_bytes_per_s if "hbm" in missed else 0
        return max(computing_s, disk_s, upload_s)

    def _peers(self, rows: float) -> float:
        """The expert workers that get any of them."""
        workers, spec = self._setup.experts.workers, self._spec
        held = spec.experts / workers
        misses = math.prod(max(1 - held / (spec.experts - taken), 0) for taken in range(spec.top_k))
        return float(workers * (1 - misses**rows))

    def _payload_bytes(self) -> tuple[float, float]:
        if not self._setup.experts.workers:
            return 0, 0
        spec, row_bytes, peers = self._spec, self._shape.row_bytes, self._peers(1)
        if self._setup.config.exchange.format == "compact":
            return peers * (spec.width * 17 / 16 + 8 * spec.top_k), peers * row_bytes
        return peers * (row_bytes + 4 * spec.top_k), spec.top_k * row_bytes

    def _transfer_s(self, rows: float) -> float:
        """At whichever end of the links has more to move."""
        setup, hardware = self._setup, self._hardware
        on_gpus = [pool.device == "cuda" for pool in (setup.attention, setup.experts)]
        if hardware.nodes > 1:
            rate = hardware.network_bytes_per_s / (hardware.gpus if any(on_gpus) else 1)
        elif any(on_gpus):
            rate = hardware.gpu_link_bytes_per_s if all(on_gpus) else hardware.upload_bytes_per_s
        else:
            return 0  # shared memory
        return rows * self.bytes_per_token() * max(setup.attention.workers / setup.experts.workers, 1) / rate
