"""SIMULATED: what the routers and the controller of a large cluster must bear. Costs are measured, loads assumed."""

import math
from dataclasses import dataclass

from bench.groups import controller_costs, router_costs
from moesaic.cluster.config.schema import MAX_ROUTERS
from moesaic.cluster.policies.groups import router_share
from moesaic.workers.models.model import Model

GROUP_GPUS = 40
ATTENTION_WORKERS = GROUP_GPUS // 4  # in a group, as "auto" has it
STREAMS = 256  # on each attention worker
STEP_S = 0.05
OUTPUT_TOKENS = 1000
MOST_BUSY = 0.7  # of a router's core


@dataclass
class RouterLoad:
    """What one router bears."""

    streams: float
    workers: int  # that it hears from

    @property
    def tokens_per_s(self) -> float:
        return self.streams / STEP_S

    @property
    def reports_per_s(self) -> float:
        return self.workers / STEP_S

    def cores(self, costs: router_costs.RouterCosts) -> float:
        token_s = costs.token_s + costs.request_s / OUTPUT_TOKENS
        return self.tokens_per_s * token_s + self.reports_per_s * costs.report_s


def router_load(groups: int, routers: int) -> RouterLoad:
    share = router_share(0, routers, groups, ATTENTION_WORKERS)
    return RouterLoad(groups * ATTENTION_WORKERS * STREAMS / routers, len(share) * ATTENTION_WORKERS)


def run(model: Model, gpus: int) -> list[str]:
    """Print the results, and return the targets that were missed."""
    groups = math.ceil(gpus / GROUP_GPUS)
    whole = router_load(groups, routers=1)
    print(
        f"SIMULATED: {groups * GROUP_GPUS:,} GPUs in {groups} groups. Assumed: {whole.workers} attention workers with"
        f" {STREAMS} streams each and steps of {STEP_S * 1000:g} ms, which make {whole.streams:,.0f} streams,"
        f" {whole.tokens_per_s:,.0f} tokens/s and {whole.tokens_per_s / OUTPUT_TOKENS:,.0f} requests/s."
    )
    costs = router_costs.measure(model.folder, router_load(groups, MAX_ROUTERS).workers)
    enough = (count for count in range(1, MAX_ROUTERS) if router_load(groups, count).cores(costs) <= MOST_BUSY)
    routers = next(enough, MAX_ROUTERS)
    load = router_load(groups, routers)
    print(
        f"A router's measured costs: {costs.token_s * 1e6:.0f} µs a token, {costs.report_s * 1e6:.0f} µs a report and"
        f" {costs.request_s * 1e3:.2f} ms a request.\nEach of {routers} routers would have {load.streams:,.0f} streams,"
        f" {load.tokens_per_s:,.0f} tokens/s, and {load.reports_per_s:,.0f} reports/s from {load.workers} workers:"
        f" {load.cores(costs):.2f} cores. Reports from all workers would take"
        f" {whole.reports_per_s * costs.report_s:.2f} cores by themselves.",
        flush=True,
    )
    misses = ["the routers cannot bear it"] if load.cores(costs) > MOST_BUSY else []
    return misses + _report_controller(controller_costs.measure(model, groups, GROUP_GPUS, routers))


def _report_controller(costs: controller_costs.ControllerCosts) -> list[str]:
    call_s, status_s = controller_costs.ray_call_s(costs.status_bytes)
    ray_cores = (costs.calls_per_s - costs.statuses_per_s) * call_s + costs.statuses_per_s * status_s
    print(
        f"The controller, on fake processes: the first layout takes {costs.layout_s:.1f} s.\n"
        f"  The saved state has {costs.state_bytes / 1e3:,.0f} kB, and the status {costs.status_bytes / 1e3:,.0f} kB.\n"
        f"  {costs.rounds_per_s:.1f} reconcile rounds a second take {costs.round_s * 1e3:.0f} ms each, and"
        f" {costs.pickles_per_s:.1f} checks for something to save {costs.pickle_s * 1e3:.0f} ms each.\n"
        f"  It makes {costs.calls_per_s:,.0f} calls a second, of which {costs.statuses_per_s:.0f} carry the status. On"
        f" real Ray, a call costs {call_s * 1e3:.2f} ms, or {status_s * 1e3:.2f} ms with the status.\n"
        f"  That is {costs.cores:.2f} cores, with the fakes' own work, and {ray_cores:.2f} for Ray's calls.\n"
        f"  Replacing a whole group takes {costs.recovery_s:.1f} s more of its time."
    )
    return ["the controller cannot bear it"] if costs.cores + ray_cores > 1 else []
