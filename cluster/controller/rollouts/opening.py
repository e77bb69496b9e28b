"""A rollout's first phase: opening the checkpoint, and finding room for its workers."""

import logging
from dataclasses import replace
from typing import NoReturn

from moesaic.cluster.config.deployments import model_keys
from moesaic.cluster.config.schema import Config, FallbackConfig, TlsConfig, or_auto
from moesaic.cluster.controller.processes.waits import first_of, in_background
from moesaic.cluster.controller.rollouts.progress import NO_ROOM_FOR_BOTH, fail_rollout
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Deployment, Stage
from moesaic.cluster.controller.state.rollout import Phase, Rollout
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.cluster.layout.beside import at_full_size, lay_out_beside, with_sizes
from moesaic.cluster.layout.config_to_settings import deployment_settings
from moesaic.cluster.layout.free_capacity import FreeCapacity
from moesaic.protos.errors import ConfigError, MoesaicError
from moesaic.workers.models.model import Model

logger = logging.getLogger(__name__)


async def keep_opening(state: ClusterState) -> NoReturn:
    while True:
        await state.changes.until(lambda: state.rollout and state.rollout.phase is Phase.OPENING)
        if rollout := state.rollout:
            await _open_unless_cancelled(state, rollout)
        state.changes.notify()


async def _open_unless_cancelled(state: ClusterState, rollout: Rollout) -> None:
    try:
        await first_of(_open(state, rollout), state.changes.until(lambda: not rollout.is_running))
    except MoesaicError as error:
        fail_rollout(state, str(error))
    except Exception as error:  # no checkpoint, however odd, may end the controller
        logger.exception("cannot open a checkpoint")
        fail_rollout(state, f"opening {rollout.config.model} failed: {error!r}")


async def _open(state: ClusterState, rollout: Rollout) -> None:
    config = rollout.config
    revision = or_auto(config.revision, None)
    model = await in_background(lambda: fetch_model(config.model, revision, config.stall_timeout_s, weights=False))
    settings = await in_background(lambda: deployment_settings(config, model, rollout.number))
    named = [own for own in state.by_traffic if own.name == rollout.name]
    for own in named:
        moved = replace(own.settings, number=settings.number, source=settings.source, folder=settings.folder)
        has_same_weights = own.checkpoint == model.fingerprint and moved == settings
        if has_same_weights and _behaviour(own.config) == _behaviour(config) and rollout.is_running:
            if own.has_yielded or (own.is_cramped and own.stage is Stage.DRAINING):
                continue  # a takeover has left it too small
            if rollout.share and not any(other.share for other in named if other is not own):
                continue  # it cannot give a share to itself, so this is a second copy
            rollout.number = own.number
            rollout.phase = Phase.STARTING
            if own.stage is Stage.DRAINING:
                own.enter(Stage.STARTING)
            return

    replaced = [] if rollout.share else named
    nodes = state.nodes
    staying, all_taken = state.room_taken(leaving_out=replaced), state.room_taken()
    bounded = config.model_copy(update={"autoscale": rollout.autoscale})
    sized = _for_layout(bounded, rollout.kept_sizes, model)
    full = await in_background(lambda: lay_out_beside(sized, model, nodes, staying, rollout.number))
    beside = await in_background(lambda: at_full_size(sized, model, nodes, all_taken, full)) if replaced else full
    if not rollout.is_running:
        return
    deployment = Deployment.first(bounded, beside or full, rank=named[0].rank if named else rollout.number)
    if not beside:
        _check_room_at_smallest(state, deployment, replaced)
    deployment.config = config  # as it was given, so that the same order finds this deployment again
    if replaced and deployment.autoscaler == "on" and replaced[0].autoscaler == "paused":
        deployment.autoscaler = "paused"
    state.deployments[rollout.number] = deployment
    for target, before in zip(deployment.targets, named[0].targets if replaced else (), strict=False):
        if target.key in rollout.kept_sizes:
            target.grown, target.shrunk = before.grown, before.shrunk
    rollout.phase = Phase.STARTING
    if not beside:
        rollout.phase = Phase.TAKING_OVER
        rollout.full_sizes = {own.number: own.sizes for own in (deployment, *replaced)}
        deployment.start_small()


def _check_room_at_smallest(state: ClusterState, new: Deployment, replaced: list[Deployment]) -> None:
    """Refuse a takeover that cannot succeed, before anything is taken from what serves."""
    taken = state.room_taken(leaving_out=replaced)
    for old in (own for own in replaced if own.share):
        kept = [worker.layout for pool in old.pools[:2] for worker in pool.active[: pool.target.fewest]]
        taken += FreeCapacity(old.config, old.layout, state.nodes, kept, old.experts.fewest).taken
    capacity = FreeCapacity(new.config, new.layout, state.nodes, [], new.experts.wanted, others=taken, is_cramped=True)
    for pool in new.pools[:2]:
        for number in range(min(pool.target.fewest, pool.target.wanted)):
            if not capacity.assign_node(pool.role, number):
                lack = capacity.describe_lack(pool.role)
                raise ConfigError(f"{NO_ROOM_FOR_BOTH}: {lack}. Add a node, or start the cluster again with it")


def _behaviour(config: Config) -> object:
    """The keys that matter once it is known which checkpoint is meant."""
    return {key: value for key, value in model_keys(config).model_dump().items() if key not in ("model", "revision")}


def _for_layout(config: Config, sizes: dict[str, int], model: Model) -> Config:
    """With the sizes that are kept, and without the routers' files, which a deployment does not need."""
    experts = sizes.get("experts", config.experts.workers) if model.spec.routed_layers else config.experts.workers
    config = with_sizes(config, sizes.get("attention", config.attention.workers), experts)
    router = config.router.model_copy(update={"keys_file": None, "tls": TlsConfig(), "fallback": FallbackConfig()})
    return config.model_copy(update={"router": router, "groups": sizes.get("groups", config.groups)})
