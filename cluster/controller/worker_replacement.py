"""Watching each worker, giving up one that is dead or stays silent, and starting the workers that a pool lacks."""

import asyncio
import logging
import operator
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from moesaic.cluster.controller.processes.interfaces import HostApi, WorkerApi
from moesaic.cluster.controller.processes.waits import SilenceError, answer_within, first_of, now_s
from moesaic.cluster.controller.rollouts.progress import fail_rollout
from moesaic.cluster.controller.state.deployment import Stage
from moesaic.cluster.controller.state.groups import Group, Pool, Worker
from moesaic.cluster.controller.state.health import describe_loss
from moesaic.cluster.controller.worker_startup import WorkerStartup
from moesaic.cluster.layout.free_capacity import FreeCapacity
from moesaic.cluster.policies.autoscaler import PrefillTotals
from moesaic.cluster.policies.worker_states import Event
from moesaic.protos.errors import MoesaicError, UnavailableError
from moesaic.protos.process.logs import log_warning

logger = logging.getLogger(__name__)

_AVOID_NODE_S = 90  # Ray takes up to 65 s to give up a node that is cut off
_MEASURE_RESTS = 10  # times `rest_s` between two measurements, which limits them to about 500 a second in all
_PHASES = 16
_LEAST_PAUSE_S = 0.01


class WorkerSupervisor:
    """The owner of a task for each of a deployment's workers, which starts it, watches it, and kills it at the end."""

    def __init__(self, startup: WorkerStartup, tasks: asyncio.TaskGroup) -> None:
        self._startup = startup
        self.deployment = startup.deployment
        self._state = startup.state
        self._launcher = startup.launcher
        self._tasks = tasks
        self._avoid_until_s: dict[str, float] = {}  # by node

    def start_missing(self, group: Group, pool: Pool, count: int, capacity: FreeCapacity) -> None:
        """Add that many workers to the pool, as far as the nodes have room and the pause after a loss has passed."""
        if now_s() < pool.next_start_s:
            return
        avoided = {node for node, until_s in self._avoid_until_s.items() if now_s() < until_s}
        pool.without_node = count
        for _ in range(count):
            if not (layout := capacity.assign_node(pool.role, pool.target.next_number, avoided, group.number)):
                return
            pool.without_node -= 1
            pool.target.next_number += 1
            pool.workers.append(Worker(layout))
            self._tasks.create_task(self.supervise(pool.workers[-1]))

    def give_up(self, worker: Worker, error: MoesaicError) -> None:
        """Record a worker as lost, so that it is killed and replaced. During the cluster's start, raise the error."""
        if worker.is_stopping:
            return
        if not self._state.has_started:
            raise error
        worker.apply(Event.LOST)
        log_warning(logger, "worker lost", worker=worker.id, node=worker.layout.node.host, reason=str(error))
        if isinstance(error, SilenceError) or not worker.has_loaded:
            self._avoid_until_s[worker.layout.node.id] = now_s() + _AVOID_NODE_S
        pool = self.deployment.pool_of(worker)
        pool.target.lost += 1
        pool.last_loss = describe_loss(worker.id, error)
        self._state.note_loss(worker.id, pool.last_loss)
        if self.deployment.stage is Stage.STARTING and not (worker.has_loaded and self.deployment.has_served):
            fail_rollout(self._state, pool.last_loss)
        served_s = now_s() - worker.loaded_s if worker.has_loaded else 0.0
        pool.next_start_s = now_s() + pool.pause.after(served_s)
        self._state.changes.notify()
        self._state.changes.notify_at(pool.next_start_s)

    async def measure(self, worker: Worker) -> None:
        assert worker.process
        status = await worker.process.call(WorkerApi.measure)
        before = worker.measured
        has_relinked = status.links != before.links or status.placement_version != before.placement_version
        if worker.is_silent or has_relinked:  # other figures change all the time, and are shown when a router reports
            self._state.changes.notify()
        self.deployment.pool_of(worker).target.busy_s += max(status.busy_s - before.busy_s, 0)
        if status.HasField("prefill"):
            gains = (
                max(getattr(status.prefill, own) - getattr(before.prefill, own), 0) for own in PrefillTotals._fields
            )
            self.deployment.prefill_totals = PrefillTotals(*map(operator.add, self.deployment.prefill_totals, gains))
        worker.measured = status
        worker.is_silent = False

    async def attempt(self, worker: Worker, work: Callable[[Worker], Coroutine[Any, Any, object]]) -> None:
        """Give the worker up if `work` fails. Return once it is stopping: Ray may take a minute to fail a call."""
        try:
            if not worker.is_stopping:
                await first_of(work(worker), worker.began_stopping.wait())
        except MoesaicError as error:
            self.give_up(worker, error)

    async def supervise(self, worker: Worker) -> None:
        if worker.is_inherited:
            worker.process = await self._launcher.runtime.find(worker.id, self._state.epoch)
        await self.attempt(worker, self._run)
        await self._launcher.kill(worker.id)
        self.deployment.pool_of(worker).workers.remove(worker)
        self._state.changes.notify()

    async def _run(self, worker: Worker) -> NoReturn:
        if worker.is_inherited:
            await self._await_answer(worker, self._adopt(worker))
        process = worker.process or await self._startup.start(worker)
        await first_of(process.raise_when_lost(), self._keep_measuring(worker), worker.updates.keep_sending(process))

    async def _adopt(self, worker: Worker) -> None:
        """Ask a worker of an earlier controller for all that is not saved."""
        if not (process := worker.process):
            raise UnavailableError(f"{worker.id} has died while the controller was being replaced")
        self._launcher.keyring.learn_from(await process.call_in_pieces(HostApi.settings))
        worker.pid = await process.call(HostApi.pid)
        worker.measured = await process.call(WorkerApi.measure)
        worker.address = (await process.call(HostApi.info)).address
        worker.is_inherited = False
        worker.is_silent = False
        self._state.changes.notify()

    async def _keep_measuring(self, worker: Worker) -> NoReturn:
        usual_s = 0.5 if self.deployment.config.autoscale.enabled else 2.0  # each call takes some time from the worker
        phase = worker.layout.settings.number % _PHASES / _PHASES
        while True:
            await self._await_answer(worker, self.measure(worker))
            interval_s = _MEASURE_RESTS * self._state.rest_s
            if interval_s <= usual_s:
                await asyncio.sleep(usual_s)
            else:  # the calls are spread over the interval, or the sum of the busy times would rise in jumps
                await asyncio.sleep(interval_s - (now_s() - phase * interval_s) % interval_s + _LEAST_PAUSE_S)

    async def _await_answer(self, worker: Worker, call: Coroutine[Any, Any, None]) -> None:
        """The worker is suspect after `peer_timeout_s` without an answer, and lost after `replace_after_s`."""
        config = self._state.config

        def on_silence(silent_s: float) -> None:
            if silent_s >= config.peer_timeout_s and not worker.is_silent:
                worker.is_silent = True
                self._state.changes.notify()

        await answer_within(worker.id, call, max(config.replace_after_s, config.peer_timeout_s), on_silence)
