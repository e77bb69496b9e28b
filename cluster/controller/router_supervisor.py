"""The routers' lives, and what they report."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from moesaic.cluster.config.schema import Config
from moesaic.cluster.controller.heartbeats import (
    PROCESS_START_TIMEOUT_S,
    answer_within,
    describe_loss,
    fetch_checkpoint,
    watch_process,
)
from moesaic.cluster.controller.keyring import Keyring
from moesaic.cluster.controller.state import ClusterState, RouterSlot
from moesaic.cluster.controller.waits import first_of, start, until
from moesaic.cluster.policies.worker_states import BackOff
from moesaic.cluster.runtime.actor_classes import ROUTER
from moesaic.cluster.runtime.actors import Actor, ActorFactory
from moesaic.protos.admin_pb2 import RouterStatus
from moesaic.protos.contracts.router_report import AdminRequest, RouterReport
from moesaic.protos.contracts.settings import RouterSettings
from moesaic.protos.errors import InvalidRequestError, MoesaicError
from moesaic.protos.process.logs import log_warning
from moesaic.protos.worker_pb2 import Vocabulary

logger = logging.getLogger(__name__)

_POLL_S = 1.0
_COUNT_TIMEOUT_S = 1.0
_PATIENCE = 6  # times a worker's, since ending a router ends its streams
_CLOSE_TIMEOUT_S = 5


class RouterSupervisor:
    def __init__(
        self,
        config: Config,
        ledger: ClusterState,
        cast: ActorFactory,
        keyring: Keyring,
        obey: Callable[[AdminRequest], None],
        on_change: Callable[[], None],
    ) -> None:
        """`obey` raises `InvalidRequestError` to refuse. `on_change` must save the ledger."""
        self.serving: dict[str, Actor] = {}
        self.vitals: dict[str, RouterReport] = {}
        self.ports_open = set[str]()
        self._config, self._ledger, self._cast, self._obey, self._on_change = config, ledger, cast, obey, on_change
        self._keyring = keyring
        self._actors: dict[str, Actor] = {}
        self._vocabulary: Vocabulary | None = None
        self._fetching_vocabulary = asyncio.Lock()
        self._counted: dict[Actor, RouterReport] = {}
        self._counting: dict[Actor, asyncio.Task[RouterReport]] = {}
        self._offered = self._finished = 0

    @property
    def all_report(self) -> bool:
        return bool(self.serving) and self.vitals.keys() == self.serving.keys()

    def adopt(self) -> list[Actor]:
        """The routers that an earlier controller has left serving. One that was still starting is ended."""
        for post in self._ledger.posts:
            actor = self._cast.find(f"{post.name}#{post.starts}", post.name)
            if actor and post.status:
                self._actors[post.name] = actor
            elif actor:
                actor.kill()
        return list(self._actors.values())

    async def keep(self, post: RouterSlot) -> None:
        """Keep a router at the post, for ever."""
        back_off, actor = BackOff(), self._actors.get(post.name)
        while True:
            started_s = time.monotonic()
            try:
                self._actors[post.name] = actor = actor or await self._start(post)
                self.ports_open.add(post.name)
                self.serving[post.name] = actor
                await first_of(actor.host("live"), self._poll(post.name, actor))
            except MoesaicError as error:
                if not self._ledger.has_started:
                    raise
                post.last_loss = describe_loss(post.name, error)
                log_warning(logger, "router lost", router=post.name, node=post.node.host, reason=str(error))
            self._actors.pop(post.name).kill()
            self.serving.pop(post.name, None)
            self.vitals.pop(post.name, None)
            actor = post.status = None
            back_off.note_loss(time.monotonic() - started_s, time.monotonic())
            await asyncio.sleep(back_off.next_start_s - time.monotonic())

    async def count(self) -> tuple[int, int] | None:
        """The requests that all routers have been offered and have finished, or None if any does not say."""
        actors = list(self.serving.values())
        for actor in actors:
            self._counting[actor] = self._counting.get(actor) or start(actor.call("poll"))
        if actors:
            await asyncio.wait(self._counting.values(), timeout=_COUNT_TIMEOUT_S)
        counted = {}
        for name, actor in self.serving.items():
            if (task := self._counting.get(actor)) and task.done() and not task.exception():
                self.vitals[name] = counted[actor] = now = task.result()
                before = self._counted.get(actor, now)
                self._offered += now.offered - before.offered
                self._finished += now.finished - before.finished
        self._counted = counted
        self._counting = {actor: task for actor, task in self._counting.items() if not task.done()}
        return (self._offered, self._finished) if counted and len(counted) == len(self.serving) else None

    async def vocabulary(self) -> Vocabulary:
        """Waits for a router that has its tokenizer."""
        async with self._fetching_vocabulary:
            while self._vocabulary is None:
                for actor in list(self.serving.values()):
                    with contextlib.suppress(MoesaicError):  # `keep` will replace it
                        self._vocabulary = await actor.host_in_pieces("call", "vocabulary")
                        break
                else:
                    await asyncio.sleep(0.1)
            return self._vocabulary

    async def drain(self) -> None:
        timeout_s = self._config.drain_timeout_s
        await self._call_all(timeout_s + _CLOSE_TIMEOUT_S, "drain", timeout_s)

    async def close(self) -> None:
        """End open streams with a status, then end the routers."""
        await self._call_all(_CLOSE_TIMEOUT_S, "close")
        for actor in self._actors.values():
            actor.kill()

    async def _call_all(self, timeout_s: float, method: str, *arguments: object) -> None:
        calls = [asyncio.wait_for(actor.call(method, *arguments), timeout_s) for actor in self.serving.values()]
        await asyncio.gather(*calls, return_exceptions=True)

    async def _start(self, post: RouterSlot) -> Actor:
        if post.node not in (nodes := self._ledger.nodes):
            taken = [other.node for other in self._ledger.posts if other.grpc_address == post.grpc_address]
            post.node = min(nodes, key=taken.count)
        post.starts += 1
        self._on_change()
        self._actors[post.name] = actor = self._cast.start(
            f"{post.name}#{post.starts}", post.name, ROUTER, post.node.id
        )
        pid = await answer_within(post.name, actor.host("pid"), PROCESS_START_TIMEOUT_S)

        async def prepare() -> RouterSettings:
            await actor.check_version(post.node.host)
            settings = await self._keyring.for_router(self._ledger.layout.router)
            folder = await fetch_checkpoint(post.name, actor, self._config, settings.deployment)
            return replace(settings, deployment=replace(settings.deployment, folder=folder))

        settings = await first_of(prepare(), watch_process(post.name, actor))

        async def open_ports() -> None:
            await actor.create(self._config.log, settings, post.grpc_address, post.http_address)
            post.grpc_address = await actor.host("get", "grpc_address")
            post.http_address = await actor.host("get", "http_address")

        await answer_within(post.name, open_ports(), PROCESS_START_TIMEOUT_S)
        self.ports_open.add(post.name)
        self._on_change()
        await answer_within(post.name, actor.call("load_tokenizer"), PROCESS_START_TIMEOUT_S)
        grpc, http = str(post.grpc_address), str(post.http_address)
        post.last_loss = ""
        post.status = RouterStatus(id=post.name, node=post.node.host, pid=pid, grpc_address=grpc, http_address=http)
        return actor

    async def _poll(self, name: str, actor: Actor) -> None:
        def on_silence(silent_s: float) -> None:
            if silent_s > _POLL_S + self._config.peer_timeout_s:
                self.vitals.pop(name, None)

        async def answer(number: int, refusal: str) -> None:
            await until(lambda: actor.has_heard("show"), 0.005)  # so that the next status shows the order
            await actor.call("answer", number, refusal)

        limit_s = _POLL_S + _PATIENCE * self._config.replace_after_s
        while True:
            self._on_change()
            call = actor.call("poll", _POLL_S if self._ledger.has_started and name in self.vitals else 0.05)
            self.vitals[name] = vitals = await answer_within(name, call, limit_s, on_silence)
            for number, order in vitals.orders.items():
                refusal = ""
                try:
                    self._obey(order)
                except InvalidRequestError as error:
                    refusal = str(error)
                self._on_change()
                await answer_within(name, answer(number, refusal), limit_s, on_silence)
