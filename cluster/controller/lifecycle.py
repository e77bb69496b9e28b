"""The controller from its start to its end: its tasks, the cluster's start and stop, and stepping down."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from moesaic.cluster.controller.launcher import Launcher
from moesaic.cluster.controller.node_watcher import watch_nodes
from moesaic.cluster.controller.processes.interfaces import RouterApi, Runtime, SupersededError
from moesaic.cluster.controller.processes.waits import first_of
from moesaic.cluster.controller.reconciler import Reconciler
from moesaic.cluster.controller.rollouts.opening import keep_opening
from moesaic.cluster.controller.router_supervisor import RouterSupervisor
from moesaic.cluster.controller.routers.vocabularies import Vocabularies
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.health import cluster_status
from moesaic.cluster.policies.worker_states import Event, State
from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.errors import MoesaicError
from moesaic.protos.process.logs import log_event

logger = logging.getLogger(__name__)

_CLOSE_TIMEOUT_S = 5


class Controller:
    """Starts, watches, replaces and resizes a cluster's routers and workers. It runs on one event loop."""

    def __init__(self, state: ClusterState, runtime: Runtime, on_started: Callable[[StatusReply], None]) -> None:
        self._state = state
        self._runtime = runtime
        self._on_started = on_started
        self._launcher = Launcher(state, runtime)
        self._skips_drain = False

    @property
    def leaves_failures_to_successor(self) -> bool:
        """Whether the cluster goes on serving if `run` fails. The caller must then see to a successor."""
        return self._runtime.is_detached and self._state.has_started

    async def run(self) -> None:
        """Run the cluster until it is told to stop, and then end all its processes.

        A failure is raised, and so is `SupersededError`, after which the processes belong to the successor.
        """
        try:
            await self._run_and_close()
        except SupersededError:  # which the closing may be the first to find out
            await asyncio.gather(*map(self._runtime.kill, self._launcher.unconfirmed))
            raise

    async def _run_and_close(self) -> None:
        try:
            stop_at_once = self._state.changes.until(lambda: self._skips_drain)
            await first_of(self._run_tasks(), self._drain_when_stopped(), stop_at_once)
        except Exception as error:
            if not isinstance(error, SupersededError) and not self.leaves_failures_to_successor:
                await self._close()
            raise
        await self._close()

    def stop(self, drain: bool) -> None:
        self._state.is_stopping = True
        if not drain:
            self._skips_drain = True
        self._state.changes.notify()

    async def _run_tasks(self) -> None:
        state = self._state
        if state.epoch > 1:
            self._inherit()
        tasks = asyncio.TaskGroup()
        routers = RouterSupervisor(state, self._launcher, tasks)
        reconciler = Reconciler(state, self._launcher, Vocabularies(state).fetch, tasks)
        try:
            async with tasks:
                reconciler.supervise_deployments()
                routers.supervise_all()
                tasks.create_task(reconciler.run())
                tasks.create_task(self._launcher.store.keep_saving())
                tasks.create_task(watch_nodes(state, self._launcher, reconciler.give_up))
                tasks.create_task(keep_opening(state))
                tasks.create_task(self._announce_start())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            routers.held_ports.release_all()

    def _inherit(self) -> None:
        """Mark what an earlier controller has left for adoption. A worker that had not loaded yet is replaced."""
        log_event(logger, "controller replaced", epoch=self._state.epoch)
        for deployment in self._state.deployments.values():
            for group in deployment.groups.values():
                group.is_moving = not deployment.is_colocated  # the last controller may have died during a move
        for worker in self._state.active_workers:
            worker.is_inherited = worker.has_loaded
            if worker.state is State.STARTING:
                worker.apply(Event.LOADED if worker.has_loaded else Event.LOST)
        for slot in self._state.router_slots:
            slot.is_inherited = True

    async def _announce_start(self) -> None:
        state = self._state
        await state.changes.until(lambda: self._is_up() and not state.is_stopping)
        status = cluster_status(state)
        state.has_started = True
        state.changes.notify()
        await self._launcher.store.save()  # or a successor would end the announced cluster at its first loss
        self._on_started(status)

    def _is_up(self) -> bool:
        """Whether the pools have their sizes, and every router knows that and reaches its attention workers."""
        state = self._state
        if state.inherited or len(state.routers) < len(state.router_slots):
            return False
        if state.has_started:  # a successor does not wait for workers, which may lack a node
            return all(router.updates.are_delivered for router in state.routers)
        serving = list(state.deployments.values())
        if any(len(own.serving_groups) < len(own.groups) for own in serving):
            return False
        return all(router.updates.are_delivered for router in state.routers) and all(map(state.is_reached, serving))

    async def _drain_when_stopped(self) -> None:
        state = self._state
        await state.changes.until(lambda: state.is_stopping)
        with contextlib.suppress(MoesaicError, TimeoutError):  # or a successor would keep routers that take no requests
            await asyncio.wait_for(self._launcher.store.save(), _CLOSE_TIMEOUT_S)
        await state.changes.until(lambda: not state.is_taking_over)
        timeout_s = state.config.drain_timeout_s
        calls = [router.process.call(RouterApi.drain, timeout_s) for router in state.routers]
        limited = [asyncio.wait_for(call, timeout_s + _CLOSE_TIMEOUT_S) for call in calls]
        await asyncio.gather(*limited, return_exceptions=True)

    async def _close(self) -> None:
        """End the open streams with a status, kill every process, and leave the runtime as it was found."""
        state = self._state
        with contextlib.suppress(MoesaicError):  # a failed save may be the very reason why the start has failed
            await self._launcher.store.save()  # which raises `SupersededError` if the processes belong to a successor
        calls = [asyncio.wait_for(router.process.call(RouterApi.close), _CLOSE_TIMEOUT_S) for router in state.routers]
        await asyncio.gather(*calls, return_exceptions=True)
        await asyncio.gather(*(self._runtime.kill(slot.process_name) for slot in state.router_slots))
        await asyncio.gather(*(self._runtime.kill(worker.id) for worker in state.workers))
        await self._launcher.store.clear()
