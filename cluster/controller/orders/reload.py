"""The order to reload: check everything, change it at once, and wait until every router has it."""

import asyncio
import contextlib
import logging
import pickle

from moesaic.cluster.config.loader import parse_config
from moesaic.cluster.config.reloading import needs_new_routers, reloaded
from moesaic.cluster.controller.orders.running_config import running_config
from moesaic.cluster.controller.routers.settings import MAX_RELOAD_BYTES, RouterSettingsSource, has_admin_key
from moesaic.cluster.controller.state.cluster import ClusterState, RouterSlot
from moesaic.protos.admin_pb2 import ReloadRequest
from moesaic.protos.errors import ConfigError
from moesaic.protos.process.logs import log_event, log_warning

logger = logging.getLogger(__name__)

_DELIVERY_TIMEOUT_S = 10  # within the time for which a router keeps an order


async def reload(state: ClusterState, source: RouterSettingsSource, order: ReloadRequest) -> str:
    """Return "", or why it was refused, or which routers lack something."""
    try:
        async with source.changing:
            await _change(state, source, order)
    except ConfigError as error:
        log_warning(logger, "reload refused", reason=str(error))
        return f"nothing was reloaded: {error}"
    version = state.router_settings.version

    def behind() -> list[RouterSlot]:
        """A slot whose router has not been given any settings yet will get the latest."""
        return [own for own in state.router_slots if own.is_inherited or (own.settings_version or version) < version]

    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(state.changes.until(lambda: not behind()), _DELIVERY_TIMEOUT_S)
    if late := behind():
        names = ", ".join(dict.fromkeys(own.name for own in late))
        return f"every router has reloaded except {names}, which is silent: it reloads when it wakes, or is replaced"
    if troubled := next((own for own in state.router_slots if own.reload_problem), None):
        return f"the keys and limits are reloaded, but {troubled.name} {troubled.reload_problem}"
    return ""


async def _change(state: ClusterState, source: RouterSettingsSource, order: ReloadRequest) -> None:
    if state.is_stopping:
        raise ConfigError("the cluster is stopping")
    given = parse_config(order.settings, "the settings")
    config = reloaded(state.config, running_config(state), given, order.from_defaults)
    settings = await source.read(config)
    if state.has_admin_key and not has_admin_key(settings):
        raise ConfigError(
            f"{config.router.keys_file} has no admin key left, which would open Admin to everyone, or close it for good"
        )
    if len(pickle.dumps(settings)) > MAX_RELOAD_BYTES:
        raise ConfigError(
            f"{config.router.keys_file} has too many keys to reload: the limit is {MAX_RELOAD_BYTES >> 20} MiB"
        )
    if order.routers or needs_new_routers(state.config.router, config.router):
        for slot in state.router_slots:
            slot.is_outdated = True
    state.replacement_failure = ""
    source.use(config, settings)
    log_event(logger, "reloaded", tenants=len(settings.tenants))
