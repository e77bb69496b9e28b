"""Keeps a cluster as its ledger wants it: starts, replaces and resizes. It is not on the token path."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from moesaic.cluster.config.schema import Config
from moesaic.cluster.controller.expert_load import ExpertLoad
from moesaic.cluster.controller.expert_mover import ExpertMover
from moesaic.cluster.controller.health import Health
from moesaic.cluster.controller.keyring import Keyring
from moesaic.cluster.controller.router_supervisor import RouterSupervisor
from moesaic.cluster.controller.state import ClusterState, StateStore, WorkerRecord
from moesaic.cluster.controller.target_sizes import TargetSizes
from moesaic.cluster.controller.waits import first_of, until
from moesaic.cluster.controller.worker_supervisor import WorkerSupervisor
from moesaic.cluster.layout.free_capacity import FreeCapacity
from moesaic.cluster.layout.initial import Layout
from moesaic.cluster.policies.autoscaler import Traffic
from moesaic.cluster.policies.worker_states import resize
from moesaic.cluster.runtime.actors import ActorFactory
from moesaic.cluster.runtime.nodes import ask_for_nodes, find_nodes, standing_request
from moesaic.protos.admin_pb2 import AutoscaleRequest, ScaleRequest, StatusReply
from moesaic.protos.contracts.kv_blocks import kv_usage
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.router_report import AdminRequest
from moesaic.protos.errors import UnavailableError
from moesaic.protos.process.logs import log_event, log_warning

logger = logging.getLogger(__name__)

_ROLES: tuple[Role, ...] = (Role.ATTENTION, Role.EXPERT)
_ROUND_S, _AUTOSCALE_S, _NODES_S = 0.5, 0.2, 3.0


class Started(NamedTuple):
    layout: Layout
    status: StatusReply


class Controller:
    """It belongs to one event loop. Every event ends in `_reconcile`, which never waits."""

    def __init__(self, config: Config, ledger: ClusterState, vault: StateStore, cast: ActorFactory) -> None:
        self.is_hurried = False  # to stop without draining
        self._config, self._ledger, self._vault = config, ledger, vault
        self._tasks = asyncio.TaskGroup()
        self._sizes = TargetSizes(config, ledger.scaling)
        self._keyring = keyring = Keyring(config.router)
        self._routers = RouterSupervisor(config, ledger, cast, keyring, self._obey, self._reconcile)
        self._fleet = WorkerSupervisor(
            config, ledger, cast, keyring, self._tasks.create_task, self._reconcile, self._routers.vocabulary
        )
        self._health = Health(ledger, self._fleet, self._routers)
        self._placer = ExpertMover(config, ledger, self._fleet, self._room, self._reconcile)
        self._load = ExpertLoad(ledger, self._fleet, config.experts.rebalance_s)
        self._draining_since_s: dict[str, float] = {}
        self._is_closed = False

    async def run(self, on_started: Callable[[Started], None]) -> None:
        """Until the cluster is told to stop, and has drained. A failure during the start is raised."""
        ledger, spawned = self._ledger, asyncio.all_tasks()
        if ledger.epoch > 1:
            log_event(logger, "controller replaced", epoch=ledger.epoch)
        try:
            async with self._tasks as tasks:
                for member in list(ledger.members.values()):
                    (self._fleet.launch if ledger.epoch == 1 else self._fleet.adopt)(member)
                if ledger.epoch > 1:
                    workers = [life.actor for life in self._fleet.lives.values()]
                    for question in self._keyring.inherit_from(self._routers.adopt(), workers):
                        tasks.create_task(question)
                for post in ledger.posts:
                    tasks.create_task(self._routers.keep(post))
                tasks.create_task(self._keep_reconciling())
                tasks.create_task(self._follow_nodes())
                tasks.create_task(self._load.follow(self._reconcile))
                if ledger.placement.holders:
                    tasks.create_task(self._placer.run(self._load.believed, self._may_shrink))
                if self._config.autoscale.enabled:
                    tasks.create_task(self._autoscale())
                await until(lambda: ledger.has_started or ledger.is_stopping or self._is_up())
                if not ledger.is_stopping:
                    ledger.has_started = True
                    on_started(Started(ledger.layout, self._health.status()))
                await until(lambda: ledger.is_stopping, 0.1)
                await first_of(self._routers.drain(), until(lambda: self.is_hurried))
                for task in asyncio.all_tasks() - spawned:
                    task.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def stop(self, drain: bool) -> None:
        self._ledger.is_stopping = True
        self.is_hurried |= not drain

    async def close(self) -> None:
        """End open streams with a status, then end every actor."""
        self._is_closed = True
        await self._routers.close()
        for name in list(self._fleet.lives):
            self._fleet.end(name)
        if self._ledger.standing_request is not None:
            ask_for_nodes([], [], self._ledger.standing_request)
        self._vault.clear()

    def _obey(self, order: AdminRequest) -> None:
        if isinstance(order, ScaleRequest):
            self._sizes.scale(order)
        elif isinstance(order, AutoscaleRequest):
            self._sizes.configure(order)
        else:
            self.stop(drain=True)

    def _reconcile(self) -> None:
        if self._is_closed:
            return
        ledger, fleet, may_shrink = self._ledger, self._fleet, self._may_shrink()
        fleet.may_load = ledger.has_started or len(self._routers.ports_open) == len(ledger.posts)
        new = [member for role in _ROLES for member in self._resize(role, may_shrink)]
        self._vault.save(ledger)

        attention = {member.id: member.address for member in ledger.pool(Role.ATTENTION) if member.address}
        in_service, status = [member.id for member in ledger.pool(Role.ATTENTION, "ready")], self._health.status()
        for router in self._routers.serving.values():
            router.tell("set_workers", attention, in_service)
            router.tell("show", status)
            router.tell("show_load", self._load.rows)
        for name in attention if ledger.placement.holders else ():
            fleet.lives[name].actor.tell("place", fleet.peers(), ledger.placement)
        for member in new:
            fleet.launch(member)

    def _resize(self, role: Role, may_shrink: bool) -> list[WorkerRecord]:
        """Returns the members that are new in the ledger."""
        ledger, pool, now_s = self._ledger, self._ledger.scaling.pools[role], time.monotonic()
        for member in ledger.pool(role, "draining"):
            if may_shrink and self._has_drained(member, now_s - self._draining_since_s.setdefault(member.id, now_s)):
                member.state = "standby"
        standby = self._sizes.standby(role) if ledger.has_started else 0
        states = {member.id: member.state for member in ledger.pool(role)}
        suspects = {
            member.id for member in ledger.pool(role) if role == Role.ATTENTION and self._health.suspicion(member)
        }
        plan = resize(states, pool.wanted, standby, may_shrink, suspects)
        for name in plan.promote:
            ledger.members[name].state = "ready"
        for name in plan.drain:
            ledger.members[name].state, self._draining_since_s[name] = "draining", now_s
        for name in plan.end:
            self._draining_since_s.pop(name, None)
            self._fleet.end(name)

        if not plan.start and not any(map(self._health.activity, ledger.pool(role))):
            pool.last_loss = ""

        new: list[WorkerRecord] = []
        if now_s >= self._fleet.back_offs[role].next_start_s:
            while len(new) < plan.start and (
                layout := self._room().house(role, ledger.next_numbers[role], self._fleet.shunned_nodes)
            ):
                ledger.next_numbers[role] += 1
                new.append(ledger.members.setdefault(layout.settings.id, WorkerRecord(layout)))
            pool.without_node = plan.start - len(new)
        return new

    def _has_drained(self, member: WorkerRecord, draining_s: float) -> bool:
        """Streams that outlast the drain are resumed on other workers."""
        if member.role == Role.EXPERT:
            return member.id not in self._ledger.placed and not self._placer.is_moving
        has_jobs = any(vitals.open_jobs.get(member.id) for vitals in self._routers.vitals.values())
        is_known = self._routers.all_report and draining_s > 2 * _ROUND_S  # the figures are from after the order
        return (is_known and not has_jobs) or draining_s > self._config.drain_timeout_s

    def _room(self) -> FreeCapacity:
        ledger, workers = self._ledger, [member.layout for member in self._ledger.members.values()]
        return FreeCapacity(
            self._config, ledger.layout, ledger.nodes, workers, ledger.scaling.pools[Role.EXPERT].wanted
        )

    def _may_shrink(self) -> bool:
        return not any(map(self._health.suspicion, self._ledger.members.values()))

    def _is_up(self) -> bool:
        ledger, routers = self._ledger, self._routers
        if any(len(ledger.pool(role, "ready")) < ledger.scaling.pools[role].wanted for role in _ROLES):
            return False
        attention = {member.id for member in ledger.pool(Role.ATTENTION, "ready")}
        told = all(actor.has_heard("show") and actor.has_heard("set_workers") for actor in routers.serving.values())
        if len(routers.vitals) < len(ledger.posts):
            return False
        return told and all(attention <= own.open_jobs.keys() for own in routers.vitals.values())

    async def _keep_reconciling(self) -> None:
        while True:
            self._reconcile()
            await asyncio.sleep(_ROUND_S)

    async def _follow_nodes(self) -> None:
        ledger, asked_for = self._ledger, 0
        home = ledger.nodes[0]
        while True:
            await asyncio.sleep(_NODES_S)
            ledger.nodes = await find_nodes(ledger.nodes)
            alive = {node.id for node in ledger.nodes}
            if home.id not in alive:
                raise UnavailableError(f"Ray's raylet on this node, {home.host}, has died or is cut off from its head")
            for member in [member for member in ledger.members.values() if member.layout.node.id not in alive]:
                self._fleet.lose(member, UnavailableError(f"its node {member.layout.node.host} has left the cluster"))
            counts = {role: ledger.scaling.pools[role].without_node for role in _ROLES}
            unmet = [ledger.layout.first(role).need for role in _ROLES for _ in range(counts[role])]
            if unmet and ledger.standing_request is None:
                ledger.standing_request = await asyncio.to_thread(standing_request)
                self._reconcile()  # which saves it
            if ledger.standing_request is not None:
                # A node that has come, and is too small, must not bring yet another.
                taken = {ledger.nodes[0], *(member.layout.node for member in ledger.members.values())}
                await asyncio.to_thread(ask_for_nodes, list(taken), unmet, ledger.standing_request)
                ledger.standing_request = ledger.standing_request if unmet else None
            if len(unmet) > asked_for:
                log_warning(logger, "no node has room, so Ray's autoscaler is asked for more", workers=len(unmet))
            asked_for = len(unmet)

    async def _autoscale(self) -> None:
        ledger, routers = self._ledger, self._routers
        await until(lambda: ledger.has_started)
        while not ledger.is_stopping:
            traffic, counts = None, await routers.count()
            if counts:
                loads = [vitals.load for vitals in routers.vitals.values()]
                serving = len(ledger.pool(Role.ATTENTION, "ready"))
                traffic = Traffic(*counts, max(load.queued_s for load in loads), max(map(kv_usage, loads)), serving)
            experts, may_shrink = ledger.pool(Role.EXPERT), self._may_shrink()
            is_steady = {member.id for member in experts} == ledger.placed and not self._placer.is_moving
            all_report = len(experts) == ledger.scaling.pools[Role.EXPERT].wanted and not any(
                map(self._health.suspicion, experts)
            )
            self._sizes.follow(traffic, self._fleet.experts_busy_s if is_steady and all_report else None, may_shrink)
            self._reconcile()
            await asyncio.sleep(_AUTOSCALE_S)
