"""Workers stay spread over the NUMA nodes while they come and go, on a simulated cluster and in virtual time."""

import asyncio

import pytest

from moesaic.cluster.cli.reports.status_text import describe_status
from tests.cluster.controller.virtual_time import in_virtual_time
from tests.support.numa_machines import numa_machine

TWO = {"nodes": (numa_machine(2),)}
FOUR = {"nodes": (numa_machine(4),)}
COLOCATED = {"experts.workers": 0}


def serving(cluster, role):
    return [own for own in cluster.status.workers if (own.role, own.state) == (role, "ready")]


def bindings(cluster, role):
    return " ".join(sorted(f"{own.numa}:{own.threads}" for own in serving(cluster, role)))


async def lose(cluster, *workers):
    for worker in workers:
        cluster.alive[worker.id].die()
    await asyncio.sleep(1)
    await cluster.settle()


@in_virtual_time
async def test_the_status_shows_bindings_only_where_there_are_any_and_after_a_new_controller(start):
    assert "numa" not in describe_status((await start()).status)
    cluster = await start(TWO)
    cluster.kill_controller()
    await cluster.settle()
    rows = [line.split() for line in describe_status(cluster.status).splitlines()[3:7]]
    assert [(row[0], row[-1]) for row in rows] == [
        ("worker", "numa"),
        ("attention-0", "0,1"),
        ("expert-0", "0"),
        ("expert-1", "1"),
    ]


@pytest.mark.parametrize("lost", [slice(2, 3), slice(1, 3), slice(0, 4)])
@in_virtual_time
async def test_replacements_take_the_numa_nodes_of_those_that_were_lost(start, lost):
    cluster = await start(FOUR)
    await lose(cluster, *serving(cluster, "expert")[lost], *serving(cluster, "attention"))
    assert (bindings(cluster, "attention"), bindings(cluster, "expert")) == ("0,1,2,3:128", "0:32 1:32 2:32 3:32")


@pytest.mark.parametrize("sizes", [{}, {"groups": 2}], ids=["one group", "two groups"])
@in_virtual_time
async def test_a_standby_worker_that_steps_in_on_the_wrong_numa_node_gives_way_again(start, sizes):
    cluster = await start(TWO | COLOCATED | sizes | {"autoscale.attention.standby": 1})
    for numa in "1001":
        await lose(cluster, next(own for own in serving(cluster, "attention") if own.numa == numa))
        await asyncio.sleep(5)
        assert bindings(cluster, "attention") == "0:32 1:32"


@in_virtual_time
async def test_the_standby_for_a_worker_that_spans_the_machine_spans_it_too(start):
    cluster = await start(TWO | {"autoscale.attention.standby": 1})
    await lose(cluster, *serving(cluster, "attention"))
    assert bindings(cluster, "attention") == "0,1:64"


@in_virtual_time
async def test_a_pool_shrinks_evenly_whichever_workers_are_oldest(start):
    cluster = await start(TWO | {"experts.workers": 4})
    await lose(cluster, *(own for own in serving(cluster, "expert") if own.numa == "1"))
    await cluster.scale(experts=2)
    assert bindings(cluster, "expert") == "0:32 1:32"


@in_virtual_time
async def test_a_pool_that_has_shrunk_grows_into_the_empty_numa_nodes(start):
    cluster = await start(FOUR | COLOCATED)
    for size in (1, 2, 3, 4):
        await cluster.scale(attention=size)
        assert bindings(cluster, "attention") == " ".join(f"{number}:32" for number in range(size))


@in_virtual_time
async def test_a_deployment_that_replaces_another_has_a_worker_on_each_numa_node(start, tiny):
    cluster = await start(FOUR)
    await cluster.deploy(tiny, name="tiny", settings="attention.max_running: 3")
    assert {own.deployment for own in cluster.status.workers} == {"tiny@2"}
    assert (bindings(cluster, "attention"), bindings(cluster, "expert")) == ("0,1,2,3:128", "0:32 1:32 2:32 3:32")
