"""The API keys and the cluster's secret. They are never saved: a new controller asks the hosts that have them."""

import asyncio
import contextlib
import secrets
from collections.abc import Collection, Coroutine
from dataclasses import replace
from typing import Any, NamedTuple

from moesaic.cluster.config.credentials import load_fallback, load_tenants
from moesaic.cluster.config.schema import RouterConfig
from moesaic.cluster.controller.waits import until
from moesaic.cluster.layout.initial import Layout
from moesaic.cluster.runtime.actors import Actor
from moesaic.protos.contracts.settings import FallbackSettings, RouterSettings, WorkerSettings
from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import MoesaicError

_RETRY_S = 0.5


class _Keys(NamedTuple):
    tenants: tuple[Tenant, ...]
    fallback: FallbackSettings | None


def without_secrets(layout: Layout) -> Layout:
    workers = [replace(worker, settings=replace(worker.settings, secret="")) for worker in layout.workers]
    return replace(layout, workers=workers, router=replace(layout.router, secret="", tenants=(), fallback=None))


class Keyring:
    """Every host has the secret, and only routers have the keys. Once no host is left that could tell, the secret is
    made anew, and the keys are read from their files.
    """

    def __init__(self, config: RouterConfig) -> None:
        self._config = config
        self._secret = ""
        self._keys: _Keys | None = None
        self._routers: list[Actor] = []
        self._workers: list[Actor] = []

    def inherit_from(self, routers: Collection[Actor], workers: Collection[Actor]) -> list[Coroutine[Any, Any, None]]:
        """Returns a question to each of the adopted hosts, for the caller to run."""
        self._routers = list(routers)
        self._workers = list(workers)
        return [self._ask(actor) for actor in (*routers, *workers)]

    async def for_worker(self, settings: WorkerSettings) -> WorkerSettings:
        return replace(settings, secret=await self._await_secret())

    async def for_router(self, settings: RouterSettings) -> RouterSettings:
        await until(lambda: self._keys or all(actor.is_killed for actor in self._routers))
        keys = self._keys = self._keys or await asyncio.to_thread(self._read_keys)
        return replace(settings, secret=await self._await_secret(), tenants=keys.tenants, fallback=keys.fallback)

    async def _await_secret(self) -> str:
        await until(lambda: self._secret or all(actor.is_killed for actor in (*self._routers, *self._workers)))
        self._secret = self._secret or secrets.token_hex()
        return self._secret

    def _read_keys(self) -> _Keys:
        return _Keys(load_tenants(self._config.keys_file), load_fallback(self._config.fallback))

    async def _ask(self, actor: Actor) -> None:
        while not actor.is_killed:
            with contextlib.suppress(MoesaicError):  # whoever watches the host kills it if that lasts
                settings = await actor.host_in_pieces("settings")
                self._secret = self._secret or settings.secret
                if isinstance(settings, RouterSettings):
                    self._keys = self._keys or _Keys(settings.tenants, settings.fallback)
                return
            await asyncio.sleep(_RETRY_S)
