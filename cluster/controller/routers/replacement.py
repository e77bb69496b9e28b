"""Replacing routers one at a time, without closing their HTTP ports.

The new router gets a second slot with the same name and addresses, and joins: it loads the tokenizers and connects to
the workers. Then it accepts HTTP connections too. Only then does the old one leave: it stops accepting, frees the gRPC
port for the new one, and finishes its requests. Until it has, it gets every update that other routers get.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import NoReturn

from moesaic.cluster.controller.processes.interfaces import RouterApi
from moesaic.cluster.controller.state.cluster import ClusterState, RouterSlot, ServingRouter, SlotStage
from moesaic.cluster.controller.state.store import StateStore
from moesaic.protos.contracts.router_report import PortState
from moesaic.protos.errors import UnavailableError
from moesaic.protos.process.logs import log_event, log_warning

logger = logging.getLogger(__name__)

_LEAVE_TIMEOUT_S = 600.0  # for open streams. No one waits for this drain, and an HTTP stream cannot be resumed.
_BIND_TIMEOUT_S = 10.0
_MAX_STARTS = 3  # of a joining router


async def keep_replacing(state: ClusterState, supervise: Callable[[RouterSlot], object]) -> NoReturn:
    while True:
        await state.changes.until(lambda: _next_to_replace(state))
        if old := _next_to_replace(state):
            state.routers_joined += 1
            new = RouterSlot(old.name, old.node, old.grpc_address, old.http_address)
            new.stage = SlotStage.JOINING
            new.serial = state.routers_joined
            state.router_slots.insert(state.router_slots.index(old) + 1, new)
            log_event(logger, "replacing a router", router=old.name)
            supervise(new)
            state.changes.notify()


def _next_to_replace(state: ClusterState) -> RouterSlot | None:
    """A slot without a router needs nothing, since the next one to start in it gets the latest settings."""
    if state.is_taking_over or state.is_stopping or state.replacement_failure:
        return None
    if any(slot.stage is not SlotStage.SERVING for slot in state.router_slots):
        return None
    return next(
        (slot for slot in state.router_slots if slot.is_outdated and _ports(slot.router) is PortState.OPEN), None
    )


def _ports(router: ServingRouter | None) -> PortState | None:
    return router.report.ports if router and router.report else None


async def hand_over(state: ClusterState, store: StateStore, slot: RouterSlot, router: ServingRouter) -> None:
    """Take one router through the stages of its slot. It returns once the router has left and closed."""

    def ports() -> PortState | None:
        return _ports(router)

    await state.changes.until(ports)
    if ports() in (PortState.WAITING, PortState.OPENING) or slot.stage is SlotStage.JOINING:
        await state.changes.until(lambda: not state.twin_of(slot) or _has_caught_up(state, router))
        router.updates.set(RouterApi.open_ports)
        await state.changes.until(lambda: ports() in (PortState.OPENING, PortState.OPEN))
        if old := state.twin_of(slot):
            old.stage = SlotStage.LEAVING
        slot.stage = SlotStage.SERVING
        state.changes.notify()
        await state.changes.until(lambda: ports() is PortState.OPEN or not state.twin_of(slot))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(state.changes.until(lambda: ports() is PortState.OPEN), _BIND_TIMEOUT_S)
        if ports() is PortState.OPENING:
            raise UnavailableError(f"{slot.name} cannot listen on {slot.grpc_address} (router.grpc_port)")

    await state.changes.until(lambda: slot.stage is SlotStage.LEAVING)
    await store.save()  # or a successor would take it for a router that serves
    router.updates.set(RouterApi.leave, max(_LEAVE_TIMEOUT_S, state.config.drain_timeout_s))
    await state.changes.until(lambda: ports() is PortState.CLOSED)
    log_event(logger, "router replaced", router=slot.name)


def _has_caught_up(state: ClusterState, router: ServingRouter) -> bool:
    """Whether it has every deployment, and reaches every worker that no other router has trouble with."""
    report = router.report
    if not report or router.report_current_at_s == float("-inf"):
        return False
    others = [own.report for own in state.routers if own is not router and own.report]
    unreached = report.in_service.difference(report.open_jobs, *(own.troubles for own in others))
    return not unreached and {own.id for own in state.by_traffic if own.has_served} <= router.deployments


def give_up_slot(state: ClusterState, slot: RouterSlot) -> bool:
    """Remove a slot whose process is gone, if its twin goes on in its place. Return whether it was removed."""
    twin = state.twin_of(slot)
    if not twin or twin.stage is SlotStage.LEAVING:
        return False
    if slot.stage is SlotStage.JOINING:
        if slot.starts < _MAX_STARTS:
            return False
        state.replacement_failure = f"A new router failed {_MAX_STARTS} times; the last time, {slot.last_loss}"
        log_warning(logger, "router not replaced", router=slot.name, reason=state.replacement_failure)
    twin.stage = SlotStage.SERVING
    state.router_slots.remove(slot)
    state.changes.notify()
    return True
