"""Estimating the exchange's part in a layer's time, for each kind of link."""

import math

from moesaic.cluster.planning.estimates.scenario import Scenario
from moesaic.workers.exchange.protocol.payloads import Payloads


class LinkTimes:
    """The costs of an attention worker's links in one layer, when `callers` of its group have work.

    `rows` is always the size of one caller's micro-batch.
    """

    def __init__(self, scenario: Scenario, callers: int) -> None:
        spec = scenario.sizes.spec
        constants = scenario.hardware.constants
        self._link = link = scenario.link
        self._callers = callers
        self._workers = scenario.experts.workers
        self._batch_tokens = scenario.batch_tokens
        held = spec.experts / self._workers
        self._chance_to_skip = math.prod(max(1 - held / (spec.experts - chosen), 0) for chosen in range(spec.top_k))

        dtype = scenario.sizes.weights.dtype
        payloads = Payloads(
            spec.expert_row_width, spec.top_k, dtype, scenario.config.exchange.format, scenario.fp8_rows
        )
        self._is_exact = payloads.format == "exact"
        peers = self._peers_called(1)
        request_bytes = peers * sum(field.size_bytes(1) for field in payloads.request_fields)
        reply_bytes = (spec.top_k if self._is_exact else peers) * payloads.row_bytes
        self.token_bytes = request_bytes + reply_bytes
        # One token's transfers, at whichever end of the links has more to move.
        byte_s = max(callers / self._workers, 1) / _bytes_per_s(scenario)
        self._request_s = request_bytes * byte_s
        self._reply_s = reply_bytes * byte_s

        self._each_peer_s = self._all_peers_s = self._pass_s = 0.0
        if link == "ipc":
            self._all_peers_s = constants["ipc_call_kernels"] * constants["small_kernel_s"]
            self._pass_s = constants["ipc_pass_kernels"] * constants["small_kernel_s"]
        else:
            is_unrecorded = link in ("shm", "tcp") and not self._is_exact  # Python then handles each call, as on gloo
            self._each_peer_s = constants["gloo_call_s" if is_unrecorded else f"{link}_call_s"]

    def passes(self, rows: float) -> int:
        """The passes in which an expert worker answers all callers. On `ipc`, one has room for only a step's rows."""
        if self._link != "ipc":
            return 1
        calls_in_pass = max(self._batch_tokens // (rows * (1 - self._chance_to_skip)), 1)
        return math.ceil(self._callers / calls_in_pass)

    def attention_s(self, rows: float) -> float:
        """The time that the calls take from an attention worker. On `ipc`, its own kernel copies the replies."""
        if self._link == "ipc":
            return self._all_peers_s + rows * self._reply_s
        return self._peers_called(rows) * self._each_peer_s

    def experts_s(self, rows: float) -> float:
        """The time that the calls take from an expert worker. On `ipc`, its own kernel copies the requests."""
        if self._link == "ipc":
            return self.passes(rows) * self._pass_s + rows * self._request_s
        return (self._callers - 1) * self._each_peer_s

    def waited_s(self, rows: float, experts_s: float) -> float:
        """The time that a micro-batch waits for transfers. On `tcp`, replies travel while the experts compute."""
        if self._link == "ipc":
            return 0
        hidden_s = min(rows * self._reply_s, experts_s) if self._link == "tcp" and self._is_exact else 0
        return rows * (self._request_s + self._reply_s) - hidden_s

    def busy_s(self, rows: float) -> float:
        """The time for which a micro-batch keeps others off the links. Between GPUs, each direction is separate."""
        combine = max if self._link in ("nccl", "ipc") else sum
        return rows * combine((self._request_s, self._reply_s))

    def round_trip_s(self, rows: float) -> float:
        fixed_s = self._each_peer_s + self._all_peers_s + self._pass_s
        return fixed_s + rows * (self._request_s + self._reply_s) / self._peers_called(rows)

    def _peers_called(self, rows: float) -> float:
        """The expected number of expert workers that get at least one of these rows."""
        return float(self._workers * (1 - self._chance_to_skip**rows))


def _bytes_per_s(scenario: Scenario) -> float:
    """The rate at which one worker's payloads travel."""
    constants = scenario.hardware.constants
    attention, experts = scenario.pools
    if scenario.is_on_cpus:
        sharers = scenario.per_node(attention.workers + experts.workers)
        return constants["network_rate"] / sharers if scenario.spans_nodes else math.inf
    if scenario.spans_nodes:
        sharers = scenario.per_node(attention.gpus + experts.gpus)
        return min(constants["network_rate"] / sharers, scenario.hardware.card_bytes_per_s)
    return constants["gpu_link_rate" if attention.device == experts.device else "upload_rate"]
