"""The controller's `Runtime`, on Ray."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.exceptions import RayError
from ray.experimental import internal_kv

from moesaic.cluster.controller.processes.interfaces import NodeRequest, Process, Result
from moesaic.cluster.layout.node_assignment import Node, Resources
from moesaic.cluster.runtime.actor_classes import ROUTER, WORKERS
from moesaic.cluster.runtime.actor_host import ActorHandle, ActorHost
from moesaic.cluster.runtime.nodes import ask_for_nodes, find_nodes, standing_request
from moesaic.cluster.runtime.ray_session import ray_failure

_KILL_TIMEOUT_S = 2


class RayRuntime:
    """A `Runtime` whose processes are Ray actors, and whose store is the key-value store of Ray's head.

    In a `namespace`, actors outlive their controller. `home` is what they should set HOME to, if Ray does not start
    them with the user's. Ray's blocking calls all run on one thread, which keeps them in order.
    """

    def __init__(self, namespace: str | None, home: str | None) -> None:
        self.is_detached = namespace is not None
        self._namespace = namespace
        self._home = home
        self._actors: dict[str, Any] = {}  # by name; only the thread uses it
        self._thread = ThreadPoolExecutor(1, "ray calls")

    def actor_options(self, name: str, node_id: str) -> dict[str, Any]:
        """Actors reserve no CPUs: those on one node share its cores, and sleep while they wait."""
        lasting = {"name": name, "namespace": self._namespace, "lifetime": "detached"} if self._namespace else {}
        return {"num_cpus": 0, "max_concurrency": 8, "label_selector": {"ray.io/node-id": node_id}, **lasting}

    def start(self, name: str, epoch: int, node: Node, need: Resources | None) -> Process:
        options = self.actor_options(name, node.id)
        if need:
            options |= {"num_gpus": need.gpus, "memory": need.memory_bytes}
        short_name = name.partition("#")[0]  # a router's process is named with a count of its starts

        def create() -> Any:
            host = ray.remote(ActorHost).options(**options)
            self._actors[name] = host.remote(short_name, WORKERS[need.role] if need else ROUTER, self._home)
            return self._actors[name]

        return ActorHandle(short_name, self._on_thread(create), epoch)

    async def find(self, name: str, epoch: int) -> Process | None:
        actor = self._on_thread(lambda: self._look_up(name))
        return ActorHandle(name.partition("#")[0], actor, epoch) if await actor else None

    async def kill(self, name: str) -> None:
        """Ray sends a kill only some time after `ray.kill` returns, so this waits until a call to the actor fails."""

        def kill() -> Any:
            actor = self._actors.pop(name, None) or self._look_up(name)
            if not actor:
                return None
            ray.kill(actor)
            return actor.wait_for_ever.remote(None)

        if failing_call := await self._on_thread(kill):
            with contextlib.suppress(RayError, TimeoutError):  # Ray is slow to fail a call to a node that is cut off
                await asyncio.wait_for(failing_call, _KILL_TIMEOUT_S)

    async def nodes(self, known: Sequence[Node]) -> list[Node]:
        return await find_nodes(known)

    async def node_request(self) -> NodeRequest:
        return await self._on_thread(standing_request)

    async def request_nodes(self, full: Sequence[Node], unmet: Sequence[Resources], others: NodeRequest) -> None:
        await self._on_thread(lambda: ask_for_nodes(full, unmet, others))

    async def load(self, key: str) -> bytes | None:
        return await self._on_thread(lambda: internal_kv._internal_kv_get(key, namespace=self._namespace))

    async def save(self, key: str, value: bytes | None) -> None:
        if value is None:
            await self._on_thread(lambda: internal_kv._internal_kv_del(key, namespace=self._namespace))
        else:
            await self._on_thread(lambda: internal_kv._internal_kv_put(key, value, namespace=self._namespace))

    def _look_up(self, name: str) -> Any:
        with contextlib.suppress(ValueError):  # there is no such actor
            return ray.get_actor(name, self._namespace) if self._namespace else None
        return None

    def _on_thread(self, call: Callable[[], Result]) -> "asyncio.Future[Result]":
        def run() -> Result:
            try:
                return call()
            except RayError as error:
                raise ray_failure(error) from None

        return asyncio.get_running_loop().run_in_executor(self._thread, run)
