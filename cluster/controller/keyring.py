"""The API keys and the cluster's secret. They are never saved: a new controller asks the processes that have them."""

import asyncio
import secrets
from dataclasses import replace
from typing import NamedTuple

from moesaic.cluster.config.credentials import load_fallback, load_tenants
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.protos.contracts.settings import FallbackSettings, RouterSettings, WorkerSettings
from moesaic.protos.contracts.tenants import Tenant


class _Keys(NamedTuple):
    tenants: tuple[Tenant, ...]
    fallback: FallbackSettings | None


class Keyring:
    """The source of the secrets in a new process's settings.

    Every process has the cluster's secret, and only routers have the keys. If no inherited process is left that could
    tell them, a new secret is made, and the keys are read from their files.
    """

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._secret = ""
        self._keys: _Keys | None = None

    def learn_from(self, settings: RouterSettings | WorkerSettings) -> None:
        """Take the secrets from the settings of an inherited process."""
        self._secret = self._secret or settings.secret
        if isinstance(settings, RouterSettings):
            self._keys = self._keys or _Keys(settings.tenants, settings.fallback)

    async def for_worker(self, settings: WorkerSettings) -> WorkerSettings:
        return replace(settings, secret=await self._await_secret())

    async def for_router(self, settings: RouterSettings) -> RouterSettings:
        slots = self._state.router_slots
        await self._state.changes.until(lambda: self._keys or not any(slot.is_inherited for slot in slots))
        keys = self._keys or await asyncio.to_thread(self._read_keys)
        self._keys = keys
        return replace(settings, secret=await self._await_secret(), tenants=keys.tenants, fallback=keys.fallback)

    async def _await_secret(self) -> str:
        await self._state.changes.until(lambda: self._secret or not self._state.inherited)
        self._secret = self._secret or secrets.token_hex()
        return self._secret

    def _read_keys(self) -> _Keys:
        router = self._state.config.router
        return _Keys(load_tenants(router.keys_file), load_fallback(router.fallback))
