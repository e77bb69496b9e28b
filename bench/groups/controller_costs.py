"""What the real controller spends on many workers. Its processes are the tests' fakes, and its clock is virtual."""

import asyncio
import contextlib
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from moesaic.cluster.controller import reconciler
from moesaic.cluster.controller.processes.interfaces import HostApi
from moesaic.cluster.controller.processes.waits import answer_within, now_s
from moesaic.cluster.controller.state import store
from moesaic.cluster.layout.node_assignment import Node
from moesaic.cluster.runtime.ray_session import embedded_ray
from moesaic.workers.models.model import Model, open_model
from tests.cluster.controller.fake_cluster import FakeCluster, first_state
from tests.cluster.controller.fake_runtime import RUNTIME
from tests.cluster.controller.virtual_time import run_in_virtual_time
from tests.support.checkpoints import write_granite

LAYERS, EXPERTS = 58, 256  # as in DeepSeek-V3, since a placement has an entry for each
NODE_GPUS = 8
_STEADY_S = 10
_RAY_CALLS = 2000


@dataclass
class ControllerCosts:
    """Times are CPU times. Rates are for a cluster under load in which nothing fails."""

    layout_s: float
    state_bytes: int
    status_bytes: int
    round_s: float  # of the reconcile loop
    rounds_per_s: float
    pickle_s: float  # of the state, to save it or to see that it has not changed
    pickles_per_s: float
    calls_per_s: float
    statuses_per_s: float  # that are sent to routers
    cores: float  # all but Ray's calls, and with the work of the fakes
    recovery_s: float  # for replacing a whole group, likewise


class _UncheckedCluster(FakeCluster):  # type: ignore[misc]
    """Without the tests' checks, which take far longer than the controller does."""

    def check_loaded(self, *arguments: object) -> None:
        pass

    check_links = check_copies_in_use = check_groups_can_serve = check_loaded

    def save(self, key: str, value: bytes) -> None:
        self.store[key] = value

    def busy_share(self) -> float:
        return 0.7

    def _saved_names(self) -> Any:
        return self.hosts


def write_model(folder: Path) -> Model:
    widths = {"hidden_size": 12, "intermediate_size": 4}
    return open_model(write_granite(folder, num_hidden_layers=LAYERS, num_local_experts=EXPERTS, **widths))


def measure(model: Model, groups: int, group_gpus: int, routers: int) -> ControllerCosts:
    gpus = groups * group_gpus
    nodes = [Node(f"node-{n}", f"10.0.0.{n}", 96, 1 << 40, NODE_GPUS) for n in range(-(-gpus // NODE_GPUS))]
    attention = group_gpus // 4
    bounds = {"autoscale.attention.min": attention, "autoscale.attention.max": attention}
    bounds |= {"autoscale.experts.max": group_gpus - attention, "autoscale.enabled": True}
    started_s = time.process_time()
    state = first_state(model, model.folder, nodes, groups=groups, **{"router.replicas": routers}, **bounds)
    layout_s = time.process_time() - started_s
    logging.disable()
    try:
        costs: ControllerCosts = run_in_virtual_time(_run(_UncheckedCluster(state), layout_s))
        return costs
    finally:
        logging.disable(logging.NOTSET)


async def _run(cluster: Any, layout_s: float) -> ControllerCosts:
    await cluster.launch()
    await cluster.until(lambda: cluster.started)
    cluster.qps = 1
    cluster.busy_workers = 1
    cluster.expert_rows = [[1] * EXPERTS] * LAYERS
    await asyncio.sleep(3)
    cluster.record()
    started_s = time.process_time()
    with _timed(reconciler.Reconciler, "run_round") as rounds_s, _timed(store.StateStore, "_pickle") as pickles_s:
        await asyncio.sleep(_STEADY_S)
    cores = (time.process_time() - started_s) / _STEADY_S
    calls = [call for target, call in cluster.steps if target != RUNTIME]
    cluster.steps = None
    return ControllerCosts(
        layout_s=layout_s,
        state_bytes=len(cluster.store["state-1"]),
        status_bytes=cluster.status.ByteSize(),
        round_s=statistics.fmean(rounds_s),
        rounds_per_s=len(rounds_s) / _STEADY_S,
        pickle_s=statistics.fmean(pickles_s),
        pickles_per_s=len(pickles_s) / _STEADY_S,
        calls_per_s=len(calls) / _STEADY_S,
        statuses_per_s=calls.count("show") / _STEADY_S,
        cores=cores,
        recovery_s=await _replace_a_group(cluster, cores),
    )


async def _replace_a_group(cluster: Any, steady_cores: float) -> float:
    """Return the CPU time that it takes beyond the usual."""
    lost = {name for name, host in cluster.alive.items() if host.group == 0}
    workers = len(cluster.status.workers)
    started_s, virtual_start_s = time.process_time(), now_s()
    for name in lost:
        cluster.hosts[name].die()

    def is_replaced() -> bool:
        return len([own for own in cluster.status.workers if own.state == "ready" and own.id not in lost]) == workers

    await cluster.until(is_replaced)
    return time.process_time() - started_s - steady_cores * (now_s() - virtual_start_s)


@contextlib.contextmanager
def _timed(owner: type, name: str) -> Iterator[list[float]]:
    """Yield a list that gets the CPU time of each call of a method."""
    times_s: list[float] = []
    method: Callable[..., Any] = getattr(owner, name)

    def timed(*arguments: object) -> Any:
        started_s = time.process_time()
        result = method(*arguments)
        times_s.append(time.process_time() - started_s)
        return result

    with mock.patch.object(owner, name, timed):
        yield times_s


def ray_call_s(argument_bytes: int) -> list[float]:
    """The caller's CPU time for one call to a real actor: without an argument, and with one of this size."""

    async def time_calls() -> list[float]:
        from moesaic.cluster.runtime.actor_host import ActorHost  # these import Ray, which had to be set up first
        from moesaic.cluster.runtime.nodes import find_nodes
        from moesaic.cluster.runtime.ray_runtime import RayRuntime

        process = RayRuntime(None, None).start("router", 1, (await find_nodes())[0], None)
        await process.call(HostApi.pid)
        times_s = []
        large = bytes(argument_bytes)
        for count, call in (
            (_RAY_CALLS, lambda: process.call(HostApi.pid)),
            (_RAY_CALLS // 10, lambda: process.call(ActorHost.receive, large)),
        ):
            started_s = time.process_time()
            for _ in range(count // 20):
                await asyncio.gather(*(answer_within("the actor", call(), 60) for _ in range(20)))
            times_s.append((time.process_time() - started_s) / count)
        return times_s

    with embedded_ray():
        return asyncio.run(time_calls())
