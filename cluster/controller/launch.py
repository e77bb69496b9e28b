"""Where the controller runs: on a thread of `serve`, or detached, in an actor that Ray starts again if it dies."""

import asyncio
import contextlib
import logging
import os
import secrets
import threading
import time
from concurrent.futures import Future
from typing import Any, Protocol

import ray

from moesaic.cluster.controller.reconciler import Controller, Started
from moesaic.cluster.controller.state import ClusterState, StateStore
from moesaic.cluster.controller.waits import first_of
from moesaic.cluster.runtime.actors import ActorFactory, SupersededError, exit_with_raylet
from moesaic.cluster.runtime.nodes import ask_for_nodes
from moesaic.protos.process.logs import log_warning, queue_printing, start_logging

logger = logging.getLogger(__name__)

_LINGER_S = 5  # for `serve` to learn how a detached cluster has ended


class ControllerHandle(Protocol):
    started: "Future[Started | None]"  # None if the cluster ended first
    ended: "Future[Exception | None]"  # with what ended it, if that was a failure

    def stop(self, drain: bool) -> None: ...

    def release(self) -> None:
        """After it has ended."""

    def clear_away(self) -> None:
        """End all that would outlive `serve`, without the controller, whose node has lost its raylet."""


class InProcessController:
    def __init__(self, ledger: ClusterState | None, home: str | None, namespace: str | None = None) -> None:
        """Starts the ledger's cluster, or adopts it. Without a ledger, the cluster has already ended."""
        self.started: Future[Started | None] = Future()
        self.ended: Future[Exception | None] = Future()
        self._drain: bool | None = None
        if ledger:
            start_logging("controller", ledger.config.log.level, ledger.config.log.file)
            threading.Thread(target=asyncio.run, args=(self._run(ledger, home, namespace),), daemon=True).start()
        else:
            self.started.set_result(None)
            self.ended.set_result(None)

    def stop(self, drain: bool) -> None:
        self._drain = drain

    def release(self) -> None:
        pass

    def clear_away(self) -> None:
        pass

    async def _run(self, ledger: ClusterState, home: str | None, namespace: str | None) -> None:
        controller, failure, vault = None, None, StateStore(namespace)
        try:
            ledger.epoch += 1
            vault.save(ledger)
            controller = Controller(ledger.config, ledger, vault, ActorFactory(namespace, home, ledger.epoch))
            await first_of(controller.run(self.started.set_result), self._pass_on_stop(controller))
        except SupersededError as error:  # the actors are no longer this controller's to end
            log_warning(logger, "controller steps down", reason=str(error))
            return
        except Exception as error:
            if namespace and self.started.done():  # serving goes on, and a successor takes over
                logger.exception("controller failed")
                logging.shutdown()  # which waits a little for the line to be written
                os._exit(1)
            failure = error
        try:
            if controller:
                await controller.close()
        finally:
            if not self.started.done():
                self.started.set_result(None)
            self.ended.set_result(failure)

    async def _pass_on_stop(self, controller: Controller) -> None:
        while True:
            if self._drain is not None:
                controller.stop(self._drain)
            await asyncio.sleep(0.1)


class _ControllerHost:
    def __init__(self, home: str | None, namespace: str) -> None:
        """All else comes from the vault. Ray frees a constructor's argument of over 100 KB once it has been used,
        and then cannot start the actor again.
        """
        exit_with_raylet()
        queue_printing("controller")
        self._tenure = InProcessController(StateStore(namespace).load(), home, namespace)
        own = ray.get_runtime_context().current_actor

        def leave() -> None:  # `serve` may be gone
            self._tenure.ended.result()
            time.sleep(_LINGER_S)
            ray.kill(own)

        threading.Thread(target=leave, daemon=True).start()

    def __repr__(self) -> str:
        return "controller"

    def await_start(self) -> Started | None:
        return self._tenure.started.result()

    def await_end(self) -> Exception | None:
        return self._tenure.ended.result()

    def stop(self, drain: bool) -> None:
        self._tenure.stop(drain)


class ActorController:
    def __init__(self, ledger: ClusterState, home: str | None) -> None:
        self._namespace = namespace = f"moesaic-{secrets.token_hex(4)}"
        StateStore(namespace).save(ledger)
        options: dict[str, Any] = {
            "name": "controller",
            "namespace": namespace,
            "lifetime": "detached",
            "num_cpus": 0,
            "max_restarts": -1,
            "max_task_retries": -1,
            "max_concurrency": 4,
            "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        }
        remote: Any = ray.remote(_ControllerHost)
        self._host = remote.options(**options).remote(home, namespace)
        self.started: Future[Started | None] = self._host.await_start.remote().future()
        self.ended: Future[Exception | None] = self._host.await_end.remote().future()

    def stop(self, drain: bool) -> None:
        self._host.stop.remote(drain)

    def release(self) -> None:
        ray.kill(self._host)

    def clear_away(self) -> None:
        """Workers go first, since Ray may end this process at any moment."""
        with contextlib.suppress(Exception):  # Ray's head may be gone too, and then nothing is left
            vault = StateStore(self._namespace)
            ledger = vault.load()
            vault.clear()
            if ledger and ledger.standing_request is not None:
                ask_for_nodes([], [], ledger.standing_request)
            while names := self._actor_names():  # a kill is only sent some time after the call returns
                for name in sorted(names, key=lambda name: name.startswith(("controller", "router"))):
                    with contextlib.suppress(ValueError):  # it has just died
                        ray.kill(ray.get_actor(name, self._namespace))
                time.sleep(0.2)

    def _actor_names(self) -> list[str]:
        named: Any = ray.util.list_named_actors(all_namespaces=True)
        return [actor["name"] for actor in named if actor["namespace"] == self._namespace]
