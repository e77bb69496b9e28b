"""Where the controller runs: on a thread of `serve`, or detached, in an actor that Ray starts again if it dies."""

import asyncio
import contextlib
import logging
import os
import threading
import time
from concurrent.futures import Future
from typing import Any, NoReturn, Self

import ray

from moesaic.cluster.config.schema import RouterConfig
from moesaic.cluster.controller.lifecycle import Controller
from moesaic.cluster.controller.processes.interfaces import SupersededError
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.store import StateStore, save_first, supersede, take_over
from moesaic.cluster.runtime import registry
from moesaic.cluster.runtime.actor_host import exit_with_raylet, restore_home
from moesaic.cluster.runtime.ray_runtime import RayRuntime
from moesaic.cluster.runtime.ray_session import can_head_return
from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.process.logs import log_warning, queue_printing, start_logging

logger = logging.getLogger(__name__)

_LINGER_S = 5  # for `serve` to learn how a detached cluster has ended
# Without a raylet, Ray ends `serve` as soon as a call to the controller fails. `serve` must first end the workers.
_OUTLIVE_RAYLET_S = 4


class ThreadController:
    """A controller on a thread of this process. Without a state, the cluster has already ended."""

    def __init__(self, state: ClusterState | None, runtime: RayRuntime) -> None:
        self.started: Future[StatusReply | None] = Future()  # None if the cluster ended first
        self.ended: Future[Exception | None] = Future()  # with what ended it, if that was a failure
        if not state:
            self._end(None)
            return
        start_logging("controller", state.config.log.level, state.config.log.file)
        self._controller = Controller(state, runtime, self.started.set_result)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, name="controller", daemon=True).start()

    def stop(self, drain: bool) -> None:
        if not self.ended.done():
            self._loop.call_soon_threadsafe(self._controller.stop, drain)

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._controller.run())
            self._end(None)
        except SupersededError as error:
            log_warning(logger, "controller steps down", reason=str(error))
        except Exception as error:
            if self._controller.leaves_failures_to_successor:
                _exit_for_successor()
            self._end(error)

    def _end(self, failure: Exception | None) -> None:
        if not self.started.done():
            self.started.set_result(None)
        self.ended.set_result(failure)


def _exit_for_successor() -> NoReturn:
    """Log the exception that is being handled, and end the controller's actor, which Ray then starts again."""
    logger.exception("controller failed")
    logging.shutdown()  # which waits a little for the line to be written
    os._exit(1)


class _ControllerHost:
    """The actor of a detached cluster's controller.

    The state comes from the store, even the first time: Ray frees a constructor's argument of over 100 KB once it has
    been used, and then cannot start the actor again.
    """

    def __init__(self, home: str | None, namespace: str) -> None:
        exit_with_raylet(_OUTLIVE_RAYLET_S)
        restore_home(home)
        queue_printing("controller")
        runtime = RayRuntime(namespace, home)
        try:
            state = asyncio.run(take_over(runtime))
        except Exception:  # Ray does not start an actor again whose constructor has raised
            _exit_for_successor()
        self._controller = ThreadController(state, runtime)
        own = ray.get_runtime_context().current_actor

        def leave() -> None:  # `serve` may be gone
            self._controller.ended.result()
            registry.forget(namespace)
            time.sleep(_LINGER_S)
            ray.kill(own)

        threading.Thread(target=leave, name="leave", daemon=True).start()

    def __repr__(self) -> str:
        return "controller"

    def await_start(self) -> StatusReply | None:
        return self._controller.started.result()

    def await_end(self) -> Exception | None:
        return self._controller.ended.result()

    def stop(self, drain: bool) -> None:
        """Stop the cluster and wait for that. If this controller dies first, Ray repeats the call to the next one."""
        self._controller.stop(drain)
        self._controller.ended.result()


class ActorController:
    """A controller in an actor, on this node. `started`, `ended` and `stop` are as in `ThreadController`."""

    def __init__(self, entry: registry.Entry, home: str | None) -> None:
        self._entry = entry
        self._runtime = RayRuntime(entry.namespace, home)
        self.can_head_return = can_head_return()
        options = self._runtime.actor_options(entry.controller_name, entry.node_id)
        remote: Any = ray.remote(_ControllerHost)
        self._host = remote.options(**options, max_restarts=-1, max_task_retries=-1).remote(home, entry.namespace)
        self.started: Future[StatusReply | None] = self._host.await_start.remote().future()
        self.ended: Future[Exception | None] = self._host.await_end.remote().future()

    @classmethod
    def start_cluster(cls, state: ClusterState, home: str | None) -> Self:
        entry = registry.Entry.of_this_process(state.config.router, None)
        registry.claim(entry)
        asyncio.run(save_first(RayRuntime(entry.namespace, home), state))
        return cls(entry, home)

    @classmethod
    def take_cluster_over(cls, earlier: registry.Entry, router: RouterConfig) -> Self:
        """Ray cannot restart a controller whose node has died, since a node never returns with its id."""
        entry = registry.Entry.of_this_process(router, earlier)
        registry.claim(entry)
        registry.kill_controllers(entry.namespace)
        return cls(entry, None)

    def stop(self, drain: bool) -> None:
        self._host.stop.remote(drain)

    def release(self) -> None:
        registry.forget(self._entry.namespace)
        ray.kill(self._host)

    def clean_up_after_ray_failure(self) -> None:
        """End all that would outlive `serve`. Workers go first, since Ray may end this process at any moment."""
        namespace = self._entry.namespace
        with contextlib.suppress(Exception):  # Ray's head may be gone too, and then nothing is left
            if not registry.is_latest(self._entry):
                return
            if state := asyncio.run(supersede(self._runtime)):
                asyncio.run(StateStore(self._runtime, state).clear())
            # A kill is sent only some time after the call returns, and without a raylet no call can wait for it.
            while names := registry.actor_names(namespace):
                for name in sorted(names, key=lambda name: name.startswith((registry.CONTROLLER, "router"))):
                    with contextlib.suppress(ValueError):  # it has just died
                        ray.kill(ray.get_actor(name, namespace))
                time.sleep(0.2)
            registry.forget(namespace)
