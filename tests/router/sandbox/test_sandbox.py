"""The child processes that prepare requests: their limits, their deaths and their ends."""

import asyncio
import shutil
import subprocess
import sys

import psutil
import pytest

from moesaic.protos.errors import InvalidRequestError
from moesaic.router.sandbox import pool
from moesaic.router.sandbox.pool import Sandbox, TaskKind
from tests.support import sandboxed
from tests.support.clusters import wait_for


class Runner:
    def __init__(self):
        self.sandbox = Sandbox(64 << 20)

    async def __call__(self, function, *arguments, kind=TaskKind.PLAIN, tenant="anyone"):
        return await self.sandbox.run(kind, tenant, function, *arguments)


@pytest.fixture
def in_sandbox(monkeypatch):
    """Runs a coroutine function, which is given a way to run tasks."""
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0})  # one child for each kind

    async def main(test):
        run = Runner()
        try:
            await run.sandbox.load(object)
            await test(run)
        finally:
            run.sandbox.close()

    return lambda test: asyncio.run(main(test))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def started(file):
    await asyncio.to_thread(wait_for, file.exists)
    return int(file.read_text())


def test_a_task_that_crashes_or_takes_too_much_is_refused_and_the_next_one_runs(in_sandbox, monkeypatch):
    monkeypatch.setattr(pool, "MOST_CPU_S", 0.5)

    async def test(run):
        with pytest.raises(InvalidRequestError, match="overflows the stack"):
            await run(sandboxed.crash)
        with pytest.raises(InvalidRequestError, match="more than 64 MiB"):
            await run(sandboxed.allocate, 80 << 20)
        with pytest.raises(InvalidRequestError, match=r"more than 0\.5 s of processor time"):
            await run(sandboxed.spin, 60)
        with pytest.raises(RuntimeError, match="KeyError: 'a bug'"):
            await run(sandboxed.fail)
        assert await run(sandboxed.allocate, 40 << 20) == 40 << 20
        assert await run(sandboxed.sleep, 0.7, kind=TaskKind.SLOW) == "done"  # waiting is not processor time

    in_sandbox(test)


def test_quick_tasks_pass_a_slow_one_which_stops_when_its_caller_leaves(in_sandbox, tmp_path):
    async def test(run):
        slow = asyncio.create_task(run(sandboxed.spin, 60, tmp_path / "pid"))
        await started(tmp_path / "pid")
        assert await run(sandboxed.spin, 0) == "done"  # once the slow one has been moved to its kind
        assert not slow.done()
        slow.cancel()
        again = asyncio.create_task(run(sandboxed.spin, 60, tmp_path / "again", kind=TaskKind.SLOW))
        pid = await started(tmp_path / "again")
        again.cancel()
        await asyncio.to_thread(wait_for, lambda: is_gone(pid), 5)

    in_sandbox(test)


def test_tenants_take_turns(in_sandbox):
    async def test(run):
        order = []

        async def one(tenant, seconds=0):
            await run(sandboxed.sleep, seconds, tenant=tenant)
            order.append(tenant)

        # A first task that is answered at once would end before the others have joined the queue.
        await asyncio.gather(one("flood", 0.3), *map(one, ["flood"] * 19 + ["other"]))
        assert order.index("other") == 1

    in_sandbox(test)


def test_a_task_whose_child_is_killed_runs_again(in_sandbox, tmp_path):
    async def test(run):
        task = asyncio.create_task(run(sandboxed.spin, 1, tmp_path / "pid", kind=TaskKind.SLOW))
        psutil.Process(await started(tmp_path / "pid")).kill()
        assert await task == "done"

    in_sandbox(test)


def sandbox_processes():
    return [one for one in psutil.Process().children(recursive=True) if "run_root" in " ".join(one.cmdline())]


def test_the_router_goes_on_when_all_its_children_are_killed_and_the_tokenizer_is_deleted(scripted, folder):
    cluster = scripted()
    before = cluster.client.tokenize("my cat")
    shutil.rmtree(folder)
    for process in (processes := sandbox_processes()):
        process.kill()
    wait_for(lambda: all(is_gone(process.pid) for process in processes))
    assert len(processes) >= 3
    assert cluster.client.tokenize("my cat") == before


@pytest.mark.slow
def test_no_child_outlives_a_killed_router():
    program = (
        "import asyncio; from moesaic.router.sandbox.pool import Sandbox; sandbox = Sandbox(1 << 26);"
        " asyncio.run(sandbox.load(object)); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as router:
        router.stdout.readline()
        children = psutil.Process(router.pid).children(recursive=True)
        router.kill()
    assert len(children) == 3
    wait_for(lambda: all(is_gone(child.pid) for child in children))
