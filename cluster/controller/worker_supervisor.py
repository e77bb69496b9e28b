"""The workers' lives: each is started or adopted, then watched until it is ended or lost."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Any

from moesaic.cluster.config.schema import Config
from moesaic.cluster.controller.heartbeats import (
    PROCESS_START_TIMEOUT_S,
    SilenceError,
    answer_within,
    describe_loss,
    fetch_checkpoint,
    watch_process,
    watch_progress,
)
from moesaic.cluster.controller.keyring import Keyring
from moesaic.cluster.controller.state import ClusterState, WorkerRecord
from moesaic.cluster.controller.waits import first_of, until
from moesaic.cluster.policies.worker_states import BackOff
from moesaic.cluster.runtime.actor_classes import WORKERS
from moesaic.cluster.runtime.actors import Actor, ActorFactory
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.admin_pb2 import WorkerStatus
from moesaic.protos.contracts.grammar_vocabulary import LARGE_VOCABULARY
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import WorkerInfo
from moesaic.protos.errors import ConfigError, MoesaicError
from moesaic.protos.process.logs import log_event, log_warning
from moesaic.protos.process.network import Address
from moesaic.protos.worker_pb2 import Vocabulary

logger = logging.getLogger(__name__)

_SHUN_S = 90  # Ray takes up to 65 s to give up a node that is cut off


@dataclass
class WorkerHandle:
    actor: Actor
    task: "asyncio.Task[None]"
    measured: WorkerStatus = field(default_factory=WorkerStatus)
    is_silent: bool = False
    loaded_s: float | None = None
    activity: str = "waiting for Ray to start the process"  # until it has loaded


class WorkerSupervisor:
    def __init__(
        self,
        config: Config,
        ledger: ClusterState,
        cast: ActorFactory,
        keyring: Keyring,
        spawn: Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"],
        on_change: Callable[[], None],
        vocabulary: Callable[[], Awaitable[Vocabulary]],
    ) -> None:
        self.lives: dict[str, WorkerHandle] = {}
        self.back_offs = defaultdict[str, BackOff](BackOff)  # by role
        self.experts_busy_s = 0.0
        self.may_load = False  # not before the routers have their ports, so that a taken one costs no time
        self._config, self._ledger, self._cast, self._spawn, self._on_change = config, ledger, cast, spawn, on_change
        self._keyring = keyring
        self._vocabulary = vocabulary
        self._shunned_s: dict[str, float] = {}
        self._interval_s = 0.5 if config.autoscale.enabled else 2.0  # each round takes some time from the workers

    @property
    def shunned_nodes(self) -> set[str]:
        return {node for node, since_s in self._shunned_s.items() if time.monotonic() < since_s + _SHUN_S}

    def peers(self) -> dict[str, Address]:
        """The expert workers that attention workers should have links to."""
        placed = self._ledger.placed
        experts = [own for own in self._ledger.pool(Role.EXPERT) if own.state == "ready" or own.id in placed]
        return {member.id: member.address for member in experts if member.address}

    def launch(self, member: WorkerRecord) -> None:
        """The ledger must have been saved with it, so that a successor finds it."""
        need, node = member.layout.need, member.layout.node
        actor = self._cast.start(member.id, member.id, WORKERS[member.role], node.id, need.memory_bytes, need.gpus)
        self.lives[member.id] = WorkerHandle(actor, self._spawn(self._live(member)))

    def adopt(self, member: WorkerRecord) -> None:
        """One that was still starting is ended, and another takes its place."""
        actor = self._cast.find(member.id, member.id)
        if actor and member.address:
            self.lives[member.id] = WorkerHandle(actor, self._spawn(self._live(member)), loaded_s=0.0)
            return
        if actor:
            actor.kill()
        del self._ledger.members[member.id]

    def end(self, name: str) -> None:
        life = self.lives.pop(name)
        del self._ledger.members[name]
        life.actor.kill()
        life.task.cancel()

    def lose(self, member: WorkerRecord, error: MoesaicError) -> None:
        if not self._ledger.has_started:
            raise error
        if not (life := self.lives.get(member.id)):
            return
        now_s = time.monotonic()
        if isinstance(error, SilenceError) or life.loaded_s is None:
            self._shunned_s[member.layout.node.id] = now_s
        self.back_offs[member.role].note_loss(0 if life.loaded_s is None else now_s - life.loaded_s, now_s)
        pool = self._ledger.scaling.pools[member.role]
        pool.lost += 1
        pool.last_loss = describe_loss(member.id, error)
        log_warning(logger, "worker lost", worker=member.id, node=member.layout.node.host, reason=str(error))
        self.end(member.id)
        self._on_change()

    async def measure(self, name: str) -> None:
        if not (life := self.lives.get(name)):
            return
        status = await life.actor.call("measure")
        if life.measured.kernels:
            self.experts_busy_s += max(status.busy_s - life.measured.busy_s, 0)
        life.measured, life.is_silent = status, False

    async def _live(self, member: WorkerRecord) -> None:
        actor = self.lives[member.id].actor
        try:
            if not member.address:
                await self._await_process(member, actor)
                await first_of(self._load(member, actor), watch_process(member.id, actor))
            await first_of(actor.host("live"), self._watch(member))
        except MoesaicError as error:
            self.lose(member, error)

    async def _await_process(self, member: WorkerRecord, actor: Actor) -> None:
        try:
            member.pid = await answer_within(member.id, actor.host("pid"), PROCESS_START_TIMEOUT_S)
        except SilenceError:
            need = member.layout.need
            raise ConfigError(
                f"Ray did not start {member.id} within {PROCESS_START_TIMEOUT_S} s: it needs"
                f" {format_size(need.memory_bytes)} of memory{' and a GPU' * need.gpus} on {member.layout.node.host},"
                " which other jobs may hold"
            ) from None

    async def _load(self, member: WorkerRecord, actor: Actor) -> None:
        ledger, life, arguments = self._ledger, self.lives[member.id], list[object]()
        await actor.check_version(member.layout.node.host)
        life.activity = "waiting for the routers"
        await until(lambda: self.may_load)
        life.activity = "fetching the checkpoint"
        folder = await fetch_checkpoint(member.id, actor, self._config, member.layout.settings)
        life.activity = "waiting for the cluster's secret"
        settings = await self._keyring.for_worker(replace(member.layout.settings, folder=folder))
        if member.role == Role.EXPERT:  # one that joins later starts with no share
            arguments += [ledger.placement.held_by(member.id)]
        else:
            life.activity = "waiting for a router's vocabulary"
            vocabulary = (
                await self._vocabulary() if ledger.layout.router.deployment.vocab_size > LARGE_VOCABULARY else None
            )
            life.activity = "waiting for an expert worker"
            await until(self._are_experts_up)
            arguments += [ledger.layout.attention, self.peers(), ledger.placement, vocabulary]
        life.activity = "loading the weights"
        await first_of(
            actor.create(self._config.log, settings, *arguments),
            watch_progress(member.id, actor, life.activity, self._config.stall_timeout_s),
        )
        info: WorkerInfo = await actor.host("get", "info")
        if (kernels := ledger.kernels.setdefault(member.role, info.status.kernels)) != info.status.kernels:
            raise ConfigError(
                f"a pool needs one kernel set to give the same bits, but {member.id} has {info.status.kernels} and"
                f" others have {kernels}: use one kind of GPU, or set 'kernels' to a set that all the processors run"
            )
        member.address, member.state = info.address, "standby"
        life.measured, life.loaded_s = info.status, time.monotonic()
        if ledger.has_started:
            log_event(logger, "worker started", worker=member.id, node=member.layout.node.host)
        self._on_change()

    def _are_experts_up(self) -> bool:
        ledger = self._ledger
        if not ledger.scaling.pools[Role.EXPERT].wanted:
            return True
        return bool(self.peers()) and (ledger.has_started or not ledger.pool(Role.EXPERT, "starting"))

    async def _watch(self, member: WorkerRecord) -> None:
        life = self.lives[member.id]

        def on_silence(silent_s: float) -> None:
            life.is_silent = silent_s >= self._config.peer_timeout_s

        while True:
            limit_s = max(self._config.replace_after_s, self._config.peer_timeout_s)
            await answer_within(member.id, self.measure(member.id), limit_s, on_silence)
            await asyncio.sleep(self._interval_s)
