"""The API keys and the cluster's secret. They are never saved: a new controller asks the processes that have them."""

import asyncio
import secrets
from dataclasses import replace

from moesaic.cluster.config.credentials import load_fallback, load_tenants
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.protos.contracts.settings import RouterSettings, WorkerSettings


class Keyring:
    """The source of the secrets in a new process's settings.

    Every process has the cluster's secret, and only routers have the keys. If no inherited process is left that could
    tell them, a new secret is made, and the keys are read from their files.
    """

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._secret = ""
        self._router: RouterSettings | None = None

    def learn_from(self, inherited: RouterSettings | WorkerSettings) -> None:
        self._secret = self._secret or inherited.secret
        if isinstance(inherited, RouterSettings):
            self._router = self._router or inherited

    async def secret(self) -> str:
        await self._state.changes.until(lambda: self._secret or not self._state.inherited)
        self._secret = self._secret or secrets.token_hex()
        return self._secret

    async def router_settings(self) -> RouterSettings:
        state = self._state
        await state.changes.until(lambda: self._router or not any(slot.is_inherited for slot in state.router_slots))
        if not self._router:
            tenants = await asyncio.to_thread(load_tenants, state.config.router.keys_file)
            fallback = await asyncio.to_thread(load_fallback, state.config.router.fallback)
            secret = await self.secret()
            self._router = replace(state.router_settings, secret=secret, tenants=tenants, fallback=fallback)
        return self._router
