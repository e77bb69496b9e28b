"""Following the nodes that join and leave, and asking for more when a worker finds no room."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from moesaic.cluster.controller.launcher import Launcher
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.groups import Worker
from moesaic.protos.errors import MoesaicError, UnavailableError
from moesaic.protos.process.logs import log_warning

logger = logging.getLogger(__name__)

_ROUND_S = 3.0


async def watch_nodes(
    state: ClusterState, launcher: Launcher, give_up: Callable[[Worker, MoesaicError], None]
) -> NoReturn:
    own_node = state.nodes[0]
    asked_for = 0
    while True:
        await asyncio.sleep(_ROUND_S)
        nodes = await launcher.ask_ray(lambda: launcher.runtime.nodes(state.nodes))
        alive = {node.id for node in nodes}
        if own_node.id not in alive:
            raise UnavailableError(f"Ray's raylet on this node, {own_node.host}, has died or is cut off from its head")
        state.nodes = nodes
        for worker in state.active_workers:
            if worker.layout.node.id not in alive:
                give_up(worker, UnavailableError(f"its node {worker.layout.node.host} has left the cluster"))
        state.changes.notify()

        if state.is_taking_over:  # it does not know yet whether nodes are lacking
            continue
        unmet = [
            deployment.layout.first(pool.role).need
            for deployment in state.by_traffic
            if not deployment.is_cramped  # its room comes from what it replaces
            for pool in deployment.pools
            for _ in range(pool.without_node)
        ]
        if unmet and state.others_request is None:
            state.others_request = await launcher.ask_ray(launcher.runtime.node_request)
            await launcher.store.save()  # so that a successor can put it back
        if state.others_request is not None:
            # Only nodes in use count as full, or a new node that is too small would bring yet another.
            full = {own_node, *(worker.layout.node for worker in state.active_workers)}
            await launcher.ask_ray(partial(launcher.runtime.request_nodes, list(full), unmet, state.others_request))
            if not unmet:
                state.others_request = None
        if len(unmet) > asked_for:
            log_warning(logger, "no node has room, so Ray's autoscaler is asked for more", workers=len(unmet))
        asked_for = len(unmet)
