"""The deployments' vocabularies, which routers make and attention workers need."""

import asyncio
import contextlib
from weakref import WeakKeyDictionary

from moesaic.cluster.controller.processes.interfaces import RouterApi
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Deployment
from moesaic.protos.errors import MoesaicError
from moesaic.protos.worker_pb2 import Vocabulary


class Vocabularies:
    """A cache that fetches each vocabulary once, and keeps it for as long as its deployment exists."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._known: WeakKeyDictionary[Deployment, Vocabulary] = WeakKeyDictionary()
        self._fetching = asyncio.Lock()

    async def fetch(self, deployment: Deployment) -> Vocabulary:
        """Return the deployment's vocabulary, as soon as a router can give it."""
        state = self._state
        while deployment not in self._known:
            await state.changes.until(lambda: any(deployment.id in own.deployments for own in state.routers))
            async with self._fetching:
                await self._ask_routers(deployment)
            if deployment not in self._known:
                await state.changes.next()
        return self._known[deployment]

    async def _ask_routers(self, deployment: Deployment) -> None:
        for router in self._state.routers:
            if deployment.id in router.deployments and deployment not in self._known:
                with contextlib.suppress(MoesaicError):  # its supervisor replaces a router that has died
                    self._known[deployment] = await router.process.call_in_pieces(RouterApi.vocabulary, deployment.id)
