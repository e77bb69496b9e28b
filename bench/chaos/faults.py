"""What a chaos run does to its cluster. Each fault returns whether it found something to hit."""

import contextlib
import random
import time
from collections.abc import Callable
from signal import SIGKILL

import psutil

from bench.chaos.target import Target
from bench.harness.checked_streams import await_true
from moesaic.protos.admin_pb2 import RouterStatus
from moesaic.router.client import MoesaicError

REPLACE_AFTER_S = 10
_MOST_EXPERT_WORKERS = 4
_MOVE_TIMEOUT_S = 60


def _workers(target: Target, role: str | None = None) -> list[int]:
    return [worker.pid for worker in target.status().workers if worker.pid and role in (None, worker.role)]


def _some(rng: random.Random, pids: list[int], count: int) -> list[int]:
    return rng.sample(pids, min(count, len(pids)))


def _kill(target: Target, pids: list[int]) -> bool:
    return sum(target.send(SIGKILL, pid) for pid in pids) > 0


def resize(target: Target, rng: random.Random) -> bool:
    target.client.scale(attention=rng.randint(1, 3), experts=rng.randint(1, _MOST_EXPERT_WORKERS))
    return True


def kill_worker(target: Target, rng: random.Random) -> bool:
    return _kill(target, _some(rng, _workers(target), 1))


def kill_several_workers(target: Target, rng: random.Random) -> bool:
    return _kill(target, _some(rng, _workers(target), rng.randint(2, 4)))


def kill_pool(target: Target, rng: random.Random) -> bool:
    return _kill(target, _workers(target, rng.choice(["attention", "expert"])))


def kill_workers_in_turn(target: Target, rng: random.Random) -> bool:
    """The second one dies while it takes over from the first."""
    pids = _some(rng, _workers(target, rng.choice(["attention", "expert"])), 2)
    _kill(target, pids[:1])
    time.sleep(rng.uniform(0.1, 3))
    return _kill(target, pids[1:])


def freeze_workers(target: Target, rng: random.Random) -> bool:
    return target.freeze(_some(rng, _workers(target), rng.randint(1, 3)), rng.uniform(1, 4))


def freeze_worker_until_replaced(target: Target, rng: random.Random) -> bool:
    return target.freeze(_some(rng, _workers(target), 1), REPLACE_AFTER_S + rng.uniform(-1, 3))


def kill_and_freeze_workers(target: Target, rng: random.Random) -> bool:
    pids = _some(rng, _workers(target), 2)
    return _kill(target, pids[:1]) and target.freeze(pids[1:], rng.uniform(1, 4))


def kill_router(target: Target, rng: random.Random) -> bool:
    return any(target.kill_router(router) for router in _one_router(target, rng))


def kill_router_and_worker(target: Target, rng: random.Random) -> bool:
    pids = _some(rng, _workers(target), 1)
    return kill_router(target, rng) and _kill(target, pids)


def freeze_router_three_times(target: Target, rng: random.Random) -> bool:
    pids, hits = [router.pid for router in _one_router(target, rng)], 0
    for _ in range(3):
        hits += target.freeze(pids, rng.uniform(1, 4))
        time.sleep(rng.uniform(0.1, 1))
    return hits == 3


def kill_router_children(target: Target, rng: random.Random) -> bool:
    """The processes in which a router reads and prepares requests."""
    routers = [psutil.Process(router.pid) for router in _one_router(target, rng)]
    pids = [child.pid for router in routers for child in router.children(recursive=True)]
    return _kill(target, _some(rng, pids, rng.randint(1, 4)))


def _one_router(target: Target, rng: random.Random) -> list[RouterStatus]:
    routers = list(target.status().routers)
    return rng.sample(routers, min(1, len(routers)))


def kill_controller_and_worker(target: Target, rng: random.Random) -> bool:
    pids = _some(rng, _workers(target), 1)
    return _kill(target, [target.status().controller.pid]) and _kill(target, pids)


def freeze_controller(target: Target, rng: random.Random) -> bool:
    return target.freeze([target.status().controller.pid], rng.uniform(1, REPLACE_AFTER_S + 5))


def kill_controller_during_move(target: Target, rng: random.Random) -> bool:
    """An expert worker is draining for just as long as its experts are moving to the others."""

    def count(state: str) -> int:
        return sum((worker.role, worker.state) == ("expert", state) for worker in target.status().workers)

    size = max(target.status().scaling.pools["expert"].wanted, 2)
    target.client.scale(experts=size)
    await_true(lambda: count("ready") == size, _MOVE_TIMEOUT_S)
    target.client.scale(experts=rng.randrange(1, size))
    await_true(lambda: count("draining") or count("ready") < size, _MOVE_TIMEOUT_S)
    # The routers go on showing the controller's last report.
    return _kill(target, [target.status().controller.pid]) and count("draining") > 0


FAULTS: dict[str, Callable[[Target, random.Random], bool]] = {
    fault.__name__: fault
    for fault in (
        resize,
        kill_worker,
        kill_several_workers,
        kill_pool,
        kill_workers_in_turn,
        freeze_workers,
        freeze_worker_until_replaced,
        kill_and_freeze_workers,
        kill_router,
        kill_router_and_worker,
        kill_router_children,
        freeze_router_three_times,
        kill_controller_and_worker,
        freeze_controller,
        kill_controller_during_move,
    )
}


def inflict(name: str, target: Target, rng: random.Random) -> bool:
    """While the cluster recovers from the last fault, it may take no order, or never reach the state for this one."""
    with contextlib.suppress(MoesaicError, TimeoutError, psutil.NoSuchProcess):
        return FAULTS[name](target, rng)
    return False
