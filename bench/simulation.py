"""SIMULATED: load rises from 100 to 10,000 QPS in 30 s. The autoscaler, resizing and dispatch are the real ones.

Workers are those of `bench.autoscale`, which measures their times. Routers and nodes are taken to be enough.
"""

import argparse
import functools
import heapq
import itertools
import random
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bench.harness.autoscale_plot import plot
from bench.paced import BATCH, TARGET_QPS, TOKENS
from moesaic.cluster.config.schema import AutoscaleConfig
from moesaic.cluster.policies.autoscaler import AttentionScaler, Traffic
from moesaic.cluster.policies.worker_states import TRANSITIONS, Event, State, resize
from moesaic.protos.admin_pb2 import PoolStatus
from moesaic.router.dispatch.worker_choice import WorkerChooser

LOAD = ((0, 100), (10, 100), (40, 10_000), (45, 10_000), (47, 100), (140, 100))  # seconds, QPS
SERVED = 0.9999  # the share of the requests that must have their first token in time
SERVED_WITHIN_S = 2.0
_TICK_S = 0.2
_TIMES_S, _RATES = np.array(LOAD, float).T


@dataclass
class Worker:
    """A simulated attention worker."""

    state: State = State.STARTING
    waiting: deque[float] = field(default_factory=deque)  # arrival times
    batch: list[tuple[float, int]] = field(default_factory=list)  # each one's arrival, and its tokens so far
    is_stepping: bool = False

    def apply(self, event: Event) -> None:
        if self.state is not State.STOPPING:
            self.state = TRANSITIONS[self.state][event]


class Simulation:
    """One run, as a queue of events in simulated time."""

    def __init__(self, standby: int, step_s: float, start_up_s: float, in_service_s: float) -> None:
        self.requests: list[tuple[float, float]] = []
        self.counts: list[tuple[float, int, int]] = []
        self._step_s = step_s
        self._start_up_s = start_up_s
        self._in_service_s = in_service_s
        usual = AutoscaleConfig()
        self._scaler = AttentionScaler(TARGET_QPS, usual.max_queue_s, usual.down_after_s)
        self._pool = PoolStatus(wanted=2, min=2, max=1024, standby=standby)
        self._dispatcher = WorkerChooser()
        self._rng = random.Random(0)
        self._numbers = itertools.count()
        self._workers = {str(next(self._numbers)): Worker(State.STANDBY) for _ in range(2 + standby)}
        self._loads: dict[str, int] = {}  # of those in service
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._now_s = 0.0
        self._offered = 0
        self._finished = 0

    def run(self) -> float:
        """Return the share of the requests that were served in time."""
        self._tick()
        self._after(1, self._arrive)
        while self._now_s < LOAD[-1][0]:
            self._now_s, _, event = heapq.heappop(self._events)
            event()
        return float(np.mean([wait_s <= SERVED_WITHIN_S for _, wait_s in self.requests]))

    def _after(self, delay_s: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self._now_s + delay_s, next(self._numbers), event))

    def _arrive(self) -> None:
        self._after(self._rng.expovariate(np.interp(self._now_s, _TIMES_S, _RATES)), self._arrive)
        self._offered += 1
        [name] = self._dispatcher.choose([], self._loads)
        self._loads[name] += 1
        self._workers[name].waiting.append(self._now_s)
        if not self._workers[name].is_stepping:
            self._step(name)

    def _step(self, name: str) -> None:
        """End the worker's last step, and begin its next."""
        worker = self._workers[name]
        self.requests += [(arrived_s, self._now_s - arrived_s) for arrived_s, tokens in worker.batch if not tokens]
        going_on = [(arrived_s, tokens + 1) for arrived_s, tokens in worker.batch if tokens + 1 < TOKENS]
        self._finished += len(worker.batch) - len(going_on)
        while worker.waiting and len(going_on) < BATCH:
            going_on.append((worker.waiting.popleft(), 0))
        worker.batch = going_on
        worker.is_stepping = bool(going_on)
        if name in self._loads:
            self._loads[name] = len(going_on) + len(worker.waiting)
        if going_on:
            self._after(self._step_s, lambda: self._step(name))

    def _tick(self) -> None:
        self._after(_TICK_S, self._tick)
        workers = self._workers
        pool = self._pool
        queued_s = max((self._now_s - worker.waiting[0] for worker in workers.values() if worker.waiting), default=0)
        traffic = Traffic(self._offered, self._finished, queued_s, 0, len(self._loads))
        pool.wanted = self._scaler.decide(self._now_s, traffic, pool).workers
        for worker in workers.values():
            if worker.state is State.DRAINING and not worker.is_stepping:
                worker.apply(Event.DRAINED)
        states_by_name = {name: worker.state for name, worker in workers.items()}
        events, missing = resize(states_by_name, pool.wanted, pool.standby, True)
        for name, event in events.items():
            workers[name].apply(event)
            if workers[name].state is State.STOPPING:
                del workers[name]
        for _ in range(missing):
            worker = Worker()
            workers[str(next(self._numbers))] = worker
            self._after(self._start_up_s, functools.partial(worker.apply, Event.LOADED))
        self._after(self._in_service_s, self._tell_routers)
        states = [worker.state for worker in workers.values()]
        self.counts.append((self._now_s, states.count(State.READY), states.count(State.STANDBY)))

    def _tell_routers(self) -> None:
        self._loads = {
            name: len(w.batch) + len(w.waiting) for name, w in self._workers.items() if w.state is State.READY
        }
        self._dispatcher.keep_workers(dict.fromkeys(self._loads, 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--standby", type=int, nargs="+", required=True, help="sizes to try, until one is enough")
    parser.add_argument("--step-s", type=float, required=True)
    parser.add_argument("--start-up-s", type=float, required=True)
    parser.add_argument(
        "--in-service-s", type=float, required=True, help="from a decision to a standby's first request"
    )
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    for standby in arguments.standby:
        simulation = Simulation(standby, arguments.step_s, arguments.start_up_s, arguments.in_service_s)
        served = simulation.run()
        most = max(ready for _, ready, _ in simulation.counts)
        print(
            f"Simulated, {standby} on standby: {served:.3%} of {len(simulation.requests):,} requests had a token within"
            f" {SERVED_WITHIN_S:g} s; {most} workers at the most, and {simulation.counts[-1][1]} at the end",
            flush=True,
        )
        if served >= SERVED:
            break
    if arguments.plot:
        plot(arguments.plot, f"Simulated, with {standby} workers on standby", simulation.requests, simulation.counts)
    sys.exit(served < SERVED)


if __name__ == "__main__":
    main()
