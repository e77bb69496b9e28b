"""Sending a workload at its pace, and watching whether this process keeps up."""

import asyncio
import contextlib
import dataclasses
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from moesaic.cluster.load.bodies import Bodies, fit_to_server
from moesaic.cluster.load.server import Outcome, Server, Target, connect
from moesaic.cluster.load.workloads import Request, Shape, Workload

_TICK_S = 0.02
_LONGEST_BURST_S = 0.002


@dataclass
class Run:
    """What a run has measured so far. It is whole after each request, so an interrupted run can be reported."""

    url: str = ""
    model: str | None = None
    start_s: float = 0.0
    end_s: float = 0.0
    cpu_s: float = 0.0
    outcomes: list[Outcome] = field(default_factory=list)  # in the order in which they ended
    send_delays_s: list[float] = field(default_factory=list)  # past the due time, of requests that were not held
    tick_delays_s: list[float] = field(default_factory=list)  # how late a timer fired, and so how late reads were
    held: int = 0  # requests that were due while the most were running
    is_interrupted: bool = False


def run_load(target: Target, workload: Workload, bodies: Bodies, on_end: Callable[[Outcome], None]) -> Run:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    run = Run()
    try:
        asyncio.run(_run(run, target, workload, bodies, on_end))
    except KeyboardInterrupt:
        if not run.outcomes:
            raise
        run.is_interrupted = True
    return run


async def _run(run: Run, target: Target, workload: Workload, bodies: Bodies, on_end: Callable[[Outcome], None]) -> None:
    async with connect(target) as server:
        if not bodies.model and not all(isinstance(e, Request) and e.body.get("model") for e in workload.requests):
            bodies = dataclasses.replace(bodies, model=await server.first_model())
        if isinstance(workload.requests[0], Shape):
            bodies = await fit_to_server(bodies, server)
        run.url = server.name
        run.model = bodies.model
        start_cpu_s = time.process_time()
        run.start_s = time.perf_counter()
        ticks = asyncio.create_task(_tick(run))
        try:
            await _send_all(run, server, workload, bodies, on_end)
        finally:
            ticks.cancel()
            run.end_s = time.perf_counter()
            run.cpu_s = time.process_time() - start_cpu_s


async def _send_all(
    run: Run, server: Server, workload: Workload, bodies: Bodies, on_end: Callable[[Outcome], None]
) -> None:
    places = asyncio.Semaphore(workload.concurrency or len(workload.requests))
    held_until_s = 0.0
    paused_s = run.start_s

    async def send(request: Request, outcome: Outcome, is_held: bool) -> None:
        if is_held:
            run.held += 1
        else:
            run.send_delays_s.append(max(0.0, time.perf_counter() - outcome.due_s))
        run.outcomes.append(await server.send(request, outcome))
        places.release()
        on_end(outcome)

    async with asyncio.TaskGroup() as tasks:
        for number in range(len(workload.requests)):
            entry = workload.requests[number]
            request = bodies.request(entry, number)
            due_s = run.start_s + workload.due_s[number] if workload.due_s else None
            now_s = time.perf_counter()
            # One turn of a busy event loop is long, so requests that are already due start together.
            if (due_s and due_s > now_s) or now_s > paused_s + _LONGEST_BURST_S:
                await asyncio.sleep(due_s - now_s if due_s else 0)
                paused_s = time.perf_counter()
            must_wait = places.locked()
            await places.acquire()
            if must_wait:
                held_until_s = time.perf_counter()
            outcome = Outcome(due_s or time.perf_counter(), entry if isinstance(entry, Shape) else None)
            tasks.create_task(send(request, outcome, outcome.due_s < held_until_s))


async def _tick(run: Run) -> None:
    while True:
        due_s = time.perf_counter() + _TICK_S
        await asyncio.sleep(_TICK_S)
        run.tick_delays_s.append(max(0.0, time.perf_counter() - due_s))
