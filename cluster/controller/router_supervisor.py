"""Starting, adopting, watching and replacing routers."""

import asyncio
import logging
import math
from dataclasses import replace
from typing import NoReturn

from moesaic.cluster.controller.launcher import Launcher
from moesaic.cluster.controller.orders.dispatch import RouterOrders
from moesaic.cluster.controller.processes.interfaces import HostApi, Process, RouterApi
from moesaic.cluster.controller.processes.waits import START_TIMEOUT_S, answer_within, first_of, now_s, watch_progress
from moesaic.cluster.controller.rollouts.router_models import keep_deployments
from moesaic.cluster.controller.routers.held_ports import HeldPorts
from moesaic.cluster.controller.routers.replacement import give_up_slot, hand_over, keep_replacing
from moesaic.cluster.controller.routers.settings import RouterSettingsSource
from moesaic.cluster.controller.state.cluster import ClusterState, RouterSlot, ServingRouter
from moesaic.cluster.controller.state.deployment import Deployment
from moesaic.cluster.controller.state.health import describe_loss
from moesaic.cluster.policies.worker_states import ReplacementPause
from moesaic.protos.admin_pb2 import RouterStatus
from moesaic.protos.contracts.router_report import RouterInfo
from moesaic.protos.contracts.settings import DeploymentSettings, RouterSettings, Succession
from moesaic.protos.errors import MoesaicError
from moesaic.protos.process.logs import log_warning

logger = logging.getLogger(__name__)

_RESUME_S = 1.0  # for streams to resume at another router, before a replacement's start competes with them for cores
_POLL_S = 1.0  # a router without news answers after this long, as its heartbeat
_SILENCE_FACTOR = 6  # a router may be silent for this many times as long as a worker, since killing it ends its streams


class RouterSupervisor:
    """The owner of the routers' processes."""

    def __init__(self, state: ClusterState, launcher: Launcher, tasks: asyncio.TaskGroup) -> None:
        self.held_ports = HeldPorts()
        self._state = state
        self._launcher = launcher
        self._tasks = tasks
        self._settings = RouterSettingsSource(state, launcher.store, launcher.keyring.secret)
        self._silence_limit_s = _POLL_S + _SILENCE_FACTOR * state.config.replace_after_s

    def supervise_all(self) -> None:
        for slot in self._state.router_slots:
            self._tasks.create_task(self._supervise(slot))
        self._tasks.create_task(
            keep_replacing(self._state, lambda slot: self._tasks.create_task(self._supervise(slot)))
        )

    async def _supervise(self, slot: RouterSlot) -> None:
        """Keep a router running in the slot, until another slot has taken this one's place."""
        state = self._state
        pause = ReplacementPause()
        inherited = await self._launcher.runtime.find(slot.process_name, state.epoch) if slot.is_inherited else None
        if slot.is_inherited and not inherited and give_up_slot(state, slot):
            return
        while True:
            started_s = now_s()
            try:
                if router := await (self._adopt(slot, inherited) if inherited else self._start(slot)):
                    await self._watch(slot, router)
            except MoesaicError as error:
                if not state.has_started:
                    raise
                slot.last_loss = describe_loss(slot.name, error)
                state.note_loss(slot.name, slot.last_loss)
                log_warning(logger, "router lost", router=slot.name, node=slot.node.host, reason=str(error))
                if not slot.router and not state.twin_of(slot):  # after a failed start, clients should wait no longer
                    self.held_ports.release(slot.name)
            inherited = None
            slot.router = None
            slot.lender = slot.reload_problem = ""
            state.changes.notify()
            await self._launcher.kill(slot.process_name)
            slot.settings_version = None
            state.changes.notify()
            if give_up_slot(state, slot):
                return
            await asyncio.sleep(max(pause.after(now_s() - started_s), _RESUME_S if state.routers else 0))

    async def _start(self, slot: RouterSlot) -> ServingRouter:
        state = self._state
        if slot.node not in state.nodes:
            taken = [other.node for other in state.router_slots if other.grpc_address == slot.grpc_address]
            slot.node = min(state.nodes, key=taken.count)
            self.held_ports.release(slot.name)
        slot.is_inherited = False
        slot.starts += 1
        state.changes.notify()
        process, pid = await self._launcher.start(slot.process_name, slot.node, None)
        settings = await first_of(self._settings_for(slot, process), watch_progress(process))
        twin = state.twin_of(slot)
        lenders = [*self.held_ports.lenders(slot.name), *([twin.lender] if twin and twin.lender else [])]
        ports = slot.grpc_address, slot.http_address, Succession(tuple(lenders), waits=bool(twin))
        await answer_within(slot.name, process.create(state.config.log, RouterApi, settings, *ports), START_TIMEOUT_S)

        async def load() -> ServingRouter:
            info = await answer_within(slot.name, process.call(HostApi.info), START_TIMEOUT_S)
            status = await self._note_ports(slot, info, pid)
            await answer_within(slot.name, process.call(RouterApi.load_tokenizer), START_TIMEOUT_S)
            return ServingRouter(process, status, {settings.deployment.id})

        return await first_of(load(), self._settings.keep_sending(slot, process))

    async def _settings_for(self, slot: RouterSlot, process: Process) -> RouterSettings:
        deployment = await self._fetch(process, self._state.default_deployment)
        settings = await self._settings.latest()
        slot.settings_version = settings.version
        slot.is_outdated = False
        return replace(settings, deployment=deployment)

    async def _fetch(self, process: Process, deployment: Deployment) -> DeploymentSettings:
        folder = await self._launcher.fetch_checkpoint(process, deployment.config.model, deployment.settings)
        return replace(deployment.settings, folder=folder)

    async def _adopt(self, slot: RouterSlot, process: Process) -> ServingRouter | None:
        """Ask an inherited router for all that is not saved. Return None if it was still starting."""

        async def ask() -> ServingRouter | None:
            info: RouterInfo | None = await process.call(HostApi.info)
            if not info or not info.deployments:
                return None
            settings = await process.call_in_pieces(RouterApi.current_settings)
            self._launcher.keyring.learn_from(settings)
            self._settings.learn_from(settings)
            slot.settings_version = settings.version
            status = await self._note_ports(slot, info, await process.call(HostApi.pid))
            return ServingRouter(process, status, set(info.deployments))

        def on_silence(silent_s: float) -> None:
            slot.is_silent = silent_s >= self._state.config.peer_timeout_s
            self._state.changes.notify()

        try:
            return await answer_within(slot.name, ask(), self._silence_limit_s, on_silence)
        finally:
            slot.is_silent = True  # if it is not adopted, the takeover need not wait until it has been killed

    async def _note_ports(self, slot: RouterSlot, info: RouterInfo, pid: int) -> RouterStatus:
        slot.grpc_address = info.grpc_address
        slot.http_address = info.http_address
        slot.has_ports = True
        slot.lender = info.lender
        self._state.changes.notify()
        if info.lender and slot.node.id == self._state.nodes[0].id:  # elsewhere, a closed port tells a load balancer
            await self.held_ports.hold(slot.name, info.lender, await self._launcher.keyring.secret())
        addresses = {"grpc_address": str(info.grpc_address), "http_address": str(info.http_address)}
        return RouterStatus(id=slot.name, node=slot.node.host, pid=pid, **addresses)

    async def _watch(self, slot: RouterSlot, router: ServingRouter) -> None:
        """Run the tasks of a serving router, until it has left its ports to another and closed."""
        orders = RouterOrders(self._state, self._settings, router)
        slot.router = router
        slot.is_inherited = False
        slot.last_loss = ""
        self._state.changes.notify()
        await first_of(
            router.process.raise_when_lost(),
            router.updates.keep_sending(router.process, self._state.changes.notify),
            keep_deployments(self._state, router, self._fetch),
            self._settings.keep_sending(slot, router.process),
            self._keep_polling(slot.name, router, orders),
            orders.keep_saving(self._launcher.store),
            hand_over(self._state, self._launcher.store, slot, router),
        )

    async def _keep_polling(self, name: str, router: ServingRouter, orders: RouterOrders) -> NoReturn:
        """Each poll returns as soon as the router has an order, or its workers have changed."""

        def on_silence(silent_s: float) -> None:
            if silent_s > _POLL_S + self._state.config.peer_timeout_s:
                router.report = None
                self._state.changes.notify()

        while True:
            is_delivered = router.updates.is_delivered
            is_current = is_delivered(RouterApi.set_traffic) and is_delivered(RouterApi.set_workers)
            asked_s = now_s() if is_current else -math.inf
            poll = router.process.call(RouterApi.poll, _POLL_S if router.report else 0, router.report)
            router.report = await answer_within(name, poll, self._silence_limit_s, on_silence)
            router.report_current_at_s = asked_s
            orders.take(router.report.orders)
            self._state.changes.notify()
