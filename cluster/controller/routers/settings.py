"""The routers' settings with the API keys, and keeping every router up to date with them.

The keys are never saved, but each reading of the files gets a version, which is saved before any router sees it. So a
new controller can tell whether a router has the latest keys. If none has, it reads the files again.
"""

import asyncio
import logging
import pickle
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NoReturn

from moesaic.cluster.config.schema import Config
from moesaic.cluster.controller.processes.interfaces import PIECE_BYTES, Process, RouterApi
from moesaic.cluster.controller.state.cluster import ClusterState, RouterSlot
from moesaic.cluster.controller.state.store import StateStore
from moesaic.cluster.layout.config_to_settings import router_settings
from moesaic.protos.contracts.settings import RouterSettings
from moesaic.protos.errors import ConfigError
from moesaic.protos.process.logs import log_warning

logger = logging.getLogger(__name__)

# Keys must stay out of Ray's object store, where it also puts the arguments beyond a call's first 10 MB.
MAX_RELOAD_BYTES = 8 << 20
_READ_TIMEOUT_S = 8
_RETRY_S = 5


class RouterSettingsSource:
    """The one place where the controller has the API keys."""

    def __init__(self, state: ClusterState, store: StateStore, secret: Callable[[], Awaitable[str]]) -> None:
        self.changing = asyncio.Lock()  # held from `read` to `use`, so that an older reading never wins
        self._state = state
        self._store = store
        self._secret = secret
        self._latest: RouterSettings | None = None

    def learn_from(self, inherited: RouterSettings) -> None:
        if inherited.version == self._state.router_settings.version:
            self._latest = self._latest or inherited

    async def latest(self) -> RouterSettings:
        """The current settings, from a running router or else from the files. Raises `ConfigError` for a bad file."""
        state = self._state
        await state.changes.until(lambda: self._latest or not any(slot.is_inherited for slot in state.router_slots))
        if not self._latest:
            await self._secret()  # which may take long, and must not hold up a reload
            async with self.changing:
                if not self._latest:
                    self.use(state.config, await self.read(state.config))
        while True:
            settings = self._latest
            await self._store.save()
            if settings and settings is self._latest:
                return settings

    async def read(self, config: Config) -> RouterSettings:
        """Read and check the files that this config names. Nothing changes yet."""
        deployment = self._state.router_settings.deployment
        reading = asyncio.to_thread(router_settings, config, deployment, await self._secret())
        try:
            return await asyncio.wait_for(reading, _READ_TIMEOUT_S)
        except TimeoutError:
            raise ConfigError(f"the routers' keys or certificates were not read within {_READ_TIMEOUT_S} s") from None

    def use(self, config: Config, settings: RouterSettings) -> None:
        state = self._state
        self._latest = replace(settings, version=(state.epoch, state.router_settings.version[1] + 1))
        state.config = config
        state.router_settings = replace(self._latest, secret="", tenants=(), fallback=None)
        state.has_admin_key = has_admin_key(settings)
        state.changes.notify()

    async def keep_sending(self, slot: RouterSlot, process: Process) -> NoReturn:
        """Send a router each new version. Raises if that fails, since it must not go on with revoked keys."""
        state = self._state
        while True:
            await state.changes.until(lambda: slot.settings_version != state.router_settings.version)
            try:
                settings = await self.latest()
            except ConfigError as error:
                log_warning(logger, "cannot read the routers' files", reason=str(error))
                await asyncio.sleep(_RETRY_S)
                continue
            pickled = pickle.dumps(settings)
            pieces = [pickled[start : start + PIECE_BYTES] for start in range(0, len(pickled), PIECE_BYTES)]
            slot.reload_problem = await process.call(RouterApi.reload_from_pieces, *pieces)
            slot.settings_version = settings.version
            state.changes.notify()


def has_admin_key(settings: RouterSettings) -> bool:
    return any(tenant.admin and tenant.keys for tenant in settings.tenants)
