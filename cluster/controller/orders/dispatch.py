"""Taking the orders that one router passes on, and answering each once."""

import asyncio
import logging
from typing import NoReturn

from moesaic.cluster.controller.orders.reload import reload
from moesaic.cluster.controller.orders.sizes import configure_autoscaler, scale
from moesaic.cluster.controller.processes.waits import start_task
from moesaic.cluster.controller.rollouts.orders import deploy, undeploy
from moesaic.cluster.controller.routers.settings import RouterSettingsSource
from moesaic.cluster.controller.state.cluster import ClusterState, ServingRouter
from moesaic.cluster.controller.state.store import StateStore
from moesaic.protos import admin_pb2
from moesaic.protos.contracts.router_report import AdminRequest
from moesaic.protos.errors import ConfigError, InvalidRequestError

logger = logging.getLogger(__name__)


class RouterOrders:
    """One router's open orders. A reload takes time, and holds up no other order."""

    def __init__(self, state: ClusterState, source: RouterSettingsSource, router: ServingRouter) -> None:
        self._state = state
        self._source = source
        self._router = router
        self._reloads: dict[int, asyncio.Task[None]] = {}  # by the order's number

    def take(self, orders: dict[int, AdminRequest]) -> None:
        answers = {number: answer for number, answer in self._router.answers.items() if number in orders}
        for number, order in orders.items():
            if number in answers or number in self._reloads:
                continue
            if isinstance(order, admin_pb2.ReloadRequest):
                self._reloads[number] = start_task(self._reload(number, order))
            else:
                answers[number] = answer_order(self._state, order)
        self._router.answers = answers

    async def keep_saving(self, store: StateStore) -> NoReturn:
        """An order is answered only once its effect is saved. Until then, the router keeps it for a successor."""
        router = self._router
        try:
            while True:
                await self._state.changes.until(lambda: router.answers.keys() - router.saved_answers.keys())
                answers = router.answers
                await store.save()
                router.saved_answers = answers
                self._state.changes.notify()
        finally:
            for task in self._reloads.values():
                task.cancel()

    async def _reload(self, number: int, order: admin_pb2.ReloadRequest) -> None:
        try:
            answer = await reload(self._state, self._source, order)
        except Exception as error:  # no file, however odd, may leave the order open. The message could quote a key.
            answer = f"the reload failed with {type(error).__name__}"
            logger.error(answer)
        self._router.answers = self._router.answers | {number: answer}
        del self._reloads[number]
        self._state.changes.notify()


def answer_order(state: ClusterState, order: AdminRequest) -> str:
    """Carry out an order that takes no time and return "", or change nothing and return why it is refused."""
    try:
        if isinstance(order, admin_pb2.ScaleRequest):
            scale(state, order)
        elif isinstance(order, admin_pb2.AutoscaleRequest):
            configure_autoscaler(state, order)
        elif isinstance(order, admin_pb2.DeployRequest):
            deploy(state, order)
        elif isinstance(order, admin_pb2.UndeployRequest):
            undeploy(state, order)
        elif isinstance(order, admin_pb2.StopRequest):
            state.is_stopping = True
    except (InvalidRequestError, ConfigError) as error:
        return str(error)
    except Exception as error:  # no order, however odd, may end the controller
        logger.exception("cannot carry out an order")
        return f"the order failed with {type(error).__name__}"
    return ""
