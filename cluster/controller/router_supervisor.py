"""Starting, adopting, watching and replacing routers, and taking the orders that they pass on."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NoReturn

from moesaic.cluster.controller.keyring import Keyring
from moesaic.cluster.controller.processes.control_api import RouterApi
from moesaic.cluster.controller.processes.heartbeats import (
    START_TIMEOUT_S,
    answer_within,
    check_version,
    describe_loss,
    fetch_checkpoint,
    watch_process,
)
from moesaic.cluster.controller.processes.runtime_interface import Process, Runtime
from moesaic.cluster.controller.processes.waits import first_of, now_s
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.records import RouterSlot, ServingRouter
from moesaic.cluster.controller.state.store import StateStore
from moesaic.cluster.policies.worker_states import replacement_back_off, replacement_pause_s
from moesaic.protos.admin_pb2 import RouterStatus
from moesaic.protos.contracts.router_report import AdminRequest, RouterInfo
from moesaic.protos.contracts.settings import RouterSettings
from moesaic.protos.errors import InvalidRequestError, MoesaicError
from moesaic.protos.process.logs import log_warning
from moesaic.protos.worker_pb2 import Vocabulary

logger = logging.getLogger(__name__)

_POLL_S = 1.0  # a router without news answers after this long, as its heartbeat
_SILENCE_FACTOR = 6  # a router may be silent for this many times as long as a worker, since killing it ends its streams


@dataclass
class RouterSupervisor:
    """The owner of the routers' processes. `carry_out` raises `InvalidRequestError` to refuse an order."""

    state: ClusterState
    runtime: Runtime
    store: StateStore
    keyring: Keyring
    carry_out: Callable[[AdminRequest], None]
    _vocabulary: Vocabulary | None = None
    _fetching_vocabulary: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def supervise(self, slot: RouterSlot) -> NoReturn:
        """Keep a router in the slot, for ever."""
        state = self.state
        back_off = replacement_back_off()
        inherited = await self.runtime.find(slot.process_name, state.epoch) if slot.is_inherited else None
        while True:
            started_s = now_s()
            try:
                router = await (self._adopt(slot, inherited) if inherited else self._start(slot))
                if router:
                    await self._watch(slot, router)
            except MoesaicError as error:
                if not state.has_started:
                    raise
                slot.last_loss = describe_loss(slot.name, error)
                log_warning(logger, "router lost", router=slot.name, node=slot.node.host, reason=str(error))
            inherited = None
            slot.router = None
            state.changes.notify()
            await self.store.save()  # which raises if the router belongs to a successor
            await self.runtime.kill(slot.process_name)
            await asyncio.sleep(replacement_pause_s(back_off, now_s() - started_s))

    async def vocabulary(self) -> Vocabulary:
        """Return the vocabulary, as soon as a router can give it."""
        async with self._fetching_vocabulary:
            while self._vocabulary is None:
                for router in self.state.routers:
                    with contextlib.suppress(MoesaicError):  # `supervise` replaces a router that has died
                        self._vocabulary = await router.process.call_for_large_result(RouterApi.vocabulary)
                        return self._vocabulary
                await self.state.changes.next()
            return self._vocabulary

    async def _start(self, slot: RouterSlot) -> ServingRouter:
        state = self.state
        if slot.node not in state.nodes:
            taken = [other.node for other in state.router_slots if other.grpc_address == slot.grpc_address]
            slot.node = min(state.nodes, key=taken.count)
        slot.is_inherited = False
        slot.is_starting = False
        slot.starts += 1
        state.changes.notify()
        await self.store.save()  # so that a successor knows of the process
        process = self.runtime.start(slot.process_name, state.epoch, slot.node, None)
        slot.is_starting = True
        pid = await answer_within(slot.name, process.pid(), START_TIMEOUT_S)
        await self.store.save()  # which raises if a successor may have looked for the process before it was there
        settings = await first_of(self._prepare(slot, process), watch_process(slot.name, process))
        creation = process.create(state.config.log, RouterApi, settings, slot.grpc_address, slot.http_address)
        await answer_within(slot.name, creation, START_TIMEOUT_S)
        info = await answer_within(slot.name, process.info(RouterInfo), START_TIMEOUT_S)
        assert info
        self._note_ports(slot, info)
        await answer_within(slot.name, process.call(RouterApi.load_tokenizer), START_TIMEOUT_S)
        return _serving(slot, process, pid)

    async def _prepare(self, slot: RouterSlot, process: Process) -> RouterSettings:
        await check_version("the router" if slot.name == "router" else slot.name, process, slot.node.host)
        settings = await self.keyring.for_router(self.state.deployment.layout.router)
        folder = await fetch_checkpoint(slot.name, process, self.state.config, settings.deployment)
        return replace(settings, deployment=replace(settings.deployment, folder=folder))

    async def _adopt(self, slot: RouterSlot, process: Process) -> ServingRouter | None:
        """Ask an inherited router for all that is not saved. Return None if it was still starting."""

        async def ask() -> ServingRouter | None:
            info = await process.info(RouterInfo)
            if not info or not info.has_tokenizer:
                return None
            self.keyring.learn_from(await process.settings())
            self._note_ports(slot, info)
            return _serving(slot, process, await process.pid())

        def on_silence(silent_s: float) -> None:
            slot.is_silent = silent_s >= self.state.config.peer_timeout_s
            self.state.changes.notify()

        try:
            return await answer_within(slot.name, ask(), self._silence_limit_s(), on_silence)
        finally:
            slot.is_silent = True  # if it is not adopted, the takeover need not wait until it has been killed

    def _note_ports(self, slot: RouterSlot, info: RouterInfo) -> None:
        slot.grpc_address = info.grpc_address
        slot.http_address = info.http_address
        slot.has_ports = True
        self.state.changes.notify()

    async def _watch(self, slot: RouterSlot, router: ServingRouter) -> NoReturn:
        slot.router = router
        slot.is_inherited = False
        slot.is_starting = False
        slot.last_loss = ""
        self.state.changes.notify()
        await first_of(
            router.process.raise_when_lost(),
            router.updates.keep_sending(router.process, self.state.changes.notify),
            self._keep_polling(slot.name, router),
            self._keep_saving_orders(router),
        )

    async def _keep_polling(self, name: str, router: ServingRouter) -> NoReturn:
        """Each poll returns as soon as the router has an order, or its workers have changed."""

        def on_silence(silent_s: float) -> None:
            if silent_s > _POLL_S + self.state.config.peer_timeout_s:
                router.report = None
                self.state.changes.notify()

        while True:
            poll = router.process.call(RouterApi.poll, _POLL_S if router.report else 0, router.report)
            router.report = await answer_within(name, poll, self._silence_limit_s(), on_silence)
            router.answers = {
                number: router.answers[number] if number in router.answers else self._answer(order)
                for number, order in router.report.orders.items()
            }
            self.state.changes.notify()

    def _answer(self, order: AdminRequest) -> str:
        try:
            self.carry_out(order)
        except InvalidRequestError as error:
            return str(error)
        return ""

    async def _keep_saving_orders(self, router: ServingRouter) -> NoReturn:
        """An order is answered only once its effect is saved. Until then, the router keeps it for a successor."""
        while True:
            await self.state.changes.until(lambda: router.answers.keys() - router.saved_answers.keys())
            answers = router.answers
            await self.store.save()
            router.saved_answers = answers
            self.state.changes.notify()

    def _silence_limit_s(self) -> float:
        return _POLL_S + _SILENCE_FACTOR * self.state.config.replace_after_s


def _serving(slot: RouterSlot, process: Process, pid: int) -> ServingRouter:
    addresses = {"grpc_address": str(slot.grpc_address), "http_address": str(slot.http_address)}
    return ServingRouter(process, RouterStatus(id=slot.name, node=slot.node.host, pid=pid, **addresses))
