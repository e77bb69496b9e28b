"""Each operation runs once undisturbed, and then again for every call that it makes and every kind of fault.

`FakeCluster` checks all along that no attention worker uses an expert copy that is not loaded, that no healthy worker
is killed before it has drained, that links stay inside a group, that a new group gets no requests before it can serve,
that no router has a revoked key or leaves before another can serve, and that a successor would know of every process.
At the end it checks that no process is left, and that no secret was
ever saved.

The slow suite tries every fault at every step. The quick one gives each fault every 16th step, in turn, or fewer
in the longest operations.
"""

import functools
import logging
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

from moesaic.protos.admin_pb2 import ReloadRequest
from tests.cluster.controller.fake_cluster import FakeCluster, Fault
from tests.cluster.controller.fake_processes import FakeRouter
from tests.cluster.controller.fake_runtime import RUNTIME
from tests.cluster.controller.virtual_time import run_in_virtual_time

UNEVEN_ROWS = [[4000, 3000] + [10] * 6] * 3


class Operation(NamedTuple):
    settings: dict
    act: Callable | None  # what is done to a cluster that has started, or None for the start itself
    sizes: tuple[int, int]  # the attention and the expert workers afterwards, in all groups
    thinning: int = 1  # the quick suite tries this many times fewer steps


async def move(cluster):
    first = cluster.placement
    cluster.expert_rows = UNEVEN_ROWS
    await cluster.until(lambda: all(cluster.sizes) and cluster.placement.hot != first.hot)
    await cluster.settle()


def scale(**sizes):
    return lambda cluster: cluster.scale(**sizes)


async def replace_expert_worker(cluster):
    cluster.hosts["expert-0"].die()
    await cluster.settle()


async def replace_group(cluster):
    for host in cluster.alive.values():
        if host.group == 1:
            host.die()
    await cluster.settle()


async def replace_controller(cluster):
    cluster.kill_controller()
    await cluster.settle()


async def redeploy(cluster):
    """A fault may make the rollout fail, and then the old deployment stays."""
    rollout = await cluster.deploy(cluster.status.deployments[0].source, settings="attention.max_running: 7")
    [serving] = cluster.status.deployments
    assert (serving.id == rollout.deployment) == (rollout.state == "done")
    assert rollout.state == "done" or "was lost" in rollout.detail or "router" in rollout.detail


async def change_key(cluster):
    with tempfile.TemporaryDirectory() as folder:
        await cluster.change_key("sk-the-next-one", Path(folder) / "keys.yaml")
        await cluster.settle()


async def replace_routers(cluster):
    old = cluster.running(FakeRouter)
    while refusal := await cluster.order(ReloadRequest(settings="router.keep_alive_s: 7")):
        assert "is silent" in refusal
    await cluster.settle()
    assert not any(own.host.is_alive for own in old)
    assert [own.first_settings.keep_alive_s for own in cluster.running(FakeRouter)] == [7] * len(old)


OPERATIONS = {
    "start": Operation({}, None, (1, 2)),
    "move": Operation({"experts.rebalance_s": 1.3}, move, (1, 2)),
    "attention up": Operation({}, scale(attention=2), (2, 2)),
    "attention down": Operation({"attention.workers": 2}, scale(attention=1), (1, 2)),
    "experts up": Operation({}, scale(experts=3), (1, 3)),
    "experts down": Operation({"experts.workers": 3}, scale(experts=2), (1, 2)),
    "replacement": Operation({}, replace_expert_worker, (1, 2)),
    "group added": Operation({}, scale(groups=2), (2, 4), thinning=3),
    "group removed": Operation({"groups": 2}, scale(groups=1), (1, 2)),
    "group lost": Operation({"groups": 2}, replace_group, (2, 4), thinning=3),
    "deploy": Operation({}, redeploy, (1, 2), thinning=2),
    "reload": Operation({"router.replicas": 2, "router.http_port": 0}, change_key, (1, 2)),
    "router replaced": Operation({}, replace_routers, (1, 2)),
    "takeover": Operation({}, replace_controller, (1, 2)),
    "stop": Operation({}, FakeCluster.stop, (0, 0)),
}


async def run(state, operation, fault=None, step=None):
    """Returns the calls that the operation made, and the error that ended the cluster, if any."""
    cluster = FakeCluster(state)
    await (cluster.start() if operation.act else cluster.launch())
    cluster.record(fault, step)
    await (operation.act(cluster) if operation.act else cluster.settle())
    steps, cluster.steps = cluster.steps, None
    assert cluster.sizes == ((0, 0) if cluster.failure else operation.sizes)
    assert not (cluster.failure and cluster.started)
    await cluster.stop(drain=False)
    return steps, cluster.failure


@functools.cache
def undisturbed_steps(state, name):
    steps, failure = run_in_virtual_time(run(state, OPERATIONS[name]))
    assert not failure
    return steps


def assert_names_the_cause(error, fault, target):
    name = "" if target == RUNTIME else target.partition("#")[0]
    causes = {
        Fault.RAISES: f"{name}.*: a scripted failure",
        Fault.DIES: f"{name}.* has died: .*",
        Fault.OTHER_DIES: r"(attention|expert)-\d has died: .*",
        Fault.FREEZES: f"{name} was silent for .*|Ray did not start {name} within .*",
    }
    assert re.fullmatch(f"{causes[fault]}|attention-0: it reaches no expert worker", str(error))


@pytest.fixture(autouse=True)
def without_logging():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("fault", Fault, ids=lambda fault: fault.name.lower())
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(
    "stride", [2 * len(Fault), pytest.param(1, marks=pytest.mark.slow)], ids=["some steps", "all steps"]
)
def test_the_cluster_becomes_as_wanted_or_its_start_fails_with_the_cause(state_with, stride, name, fault):
    operation = OPERATIONS[name]
    state = state_with(**operation.settings)
    steps = undisturbed_steps(state, name)
    thinning = operation.thinning if stride > 1 else 1
    first = list(Fault).index(fault) % stride * thinning
    chosen = [index for index in range(first, len(steps), stride * thinning) if fault.applies_to(steps, index)]
    print(f"{len(chosen)} scenarios, of {len(steps)} steps")
    for index in chosen:
        try:
            disturbed, failure = run_in_virtual_time(run(state, operation, fault, index))
            assert disturbed[: index + 1] == steps[: index + 1]
            if failure:
                assert_names_the_cause(failure, fault, steps[index][0])
        except Exception as error:
            error.add_note(f"At step {index}, {steps[index]}, {fault.value}.")
            raise
