"""A rollout's first phase: opening the checkpoint, and finding room for its workers."""

import logging
from dataclasses import replace
from typing import NoReturn

from moesaic.cluster.config.deployments import model_keys
from moesaic.cluster.config.schema import Config
from moesaic.cluster.controller.processes.waits import first_of, in_background
from moesaic.cluster.controller.rollouts.progress import NO_ROOM_FOR_BOTH, fail_rollout
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Deployment, Stage
from moesaic.cluster.controller.state.groups import Pool
from moesaic.cluster.controller.state.rollout import Phase, Rollout
from moesaic.cluster.download.deployment_models import fetch_for
from moesaic.cluster.layout.beside import at_full_size, lay_out_beside
from moesaic.cluster.layout.config_to_settings import deployment_settings
from moesaic.cluster.layout.encoders import can_take_images
from moesaic.cluster.layout.free_capacity import CrampedCapacity, FreeCapacity
from moesaic.cluster.layout.initial import Layout
from moesaic.cluster.layout.pool_sizes import with_encoders, with_sizes
from moesaic.protos.contracts.settings import DeploymentSettings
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
    model = await in_background(lambda: fetch_for(config, weights=False))
    settings = await in_background(lambda: deployment_settings(config, model, rollout.number))
    if not rollout.is_running:
        return
    named = [own for own in state.by_traffic if own.name == rollout.name]
    if same := _find_same(rollout, named, model, settings):
        rollout.number = same.number
        rollout.phase = Phase.STARTING
        if same.stage is Stage.DRAINING:
            same.enter(Stage.STARTING)
        return
    full, beside = await _find_room(state, rollout, model, _replaced(rollout, named))
    if rollout.is_running:
        _add_deployment(state, rollout, named, full, beside)


def _find_same(
    rollout: Rollout, named: list[Deployment], model: Model, settings: DeploymentSettings
) -> Deployment | None:
    """Return a deployment that is already what the rollout asks for."""
    for own in named:
        moved = replace(own.settings, number=settings.number, source=settings.source, folder=settings.folder)
        has_same_weights = own.checkpoint == model.fingerprint and moved == settings
        is_too_small = own.has_yielded or (own.is_cramped and own.stage is Stage.DRAINING)  # after a takeover
        # It cannot give a share to itself, so then a second copy is meant.
        is_sole_giver = rollout.share and not any(other.share for other in named if other is not own)
        if (
            has_same_weights
            and _behaviour(own.config) == _behaviour(rollout.config)
            and not (is_too_small or is_sole_giver)
        ):
            return own
    return None


def _replaced(rollout: Rollout, named: list[Deployment]) -> list[Deployment]:
    return [] if rollout.share else named


async def _find_room(
    state: ClusterState, rollout: Rollout, model: Model, replaced: list[Deployment]
) -> tuple[Layout, Layout | None]:
    """Return its layout once the `replaced` are gone, and one as good beside them, if there is room for that."""
    nodes = state.nodes
    staying = state.room_taken(leaving_out=replaced)
    all_taken = state.room_taken()
    sized = _with_kept_sizes(_bounded(rollout), rollout.kept_sizes, model)
    full = await in_background(lambda: lay_out_beside(sized, model, nodes, staying, rollout.number))
    if not replaced:
        return full, full
    return full, await in_background(lambda: at_full_size(sized, model, nodes, all_taken, full))


def _add_deployment(
    state: ClusterState, rollout: Rollout, named: list[Deployment], full: Layout, beside: Layout | None
) -> None:
    replaced = _replaced(rollout, named)
    deployment = Deployment.first(_bounded(rollout), beside or full, rank=named[0].rank if named else rollout.number)
    if not beside:
        _check_room_at_smallest(state, deployment, replaced)
    deployment.config = rollout.config  # as it was given, so that the same order finds this deployment again
    if replaced and deployment.autoscaler == "on" and replaced[0].autoscaler == "paused":
        deployment.autoscaler = "paused"
    state.deployments[rollout.number] = deployment
    old_targets = {target.key: target for target in named[0].targets} if replaced else {}
    for target in deployment.targets:
        if target.key in rollout.kept_sizes and (before := old_targets.get(target.key)):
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
        kept = [worker.layout for pool in _first_pools(old) for worker in pool.active[: pool.target.fewest]]
        taken += FreeCapacity(old.config, old.layout, state.nodes, kept, old.experts.fewest).taken
    capacity = CrampedCapacity(new.config, new.layout, state.nodes, [], new.experts.wanted, others=taken)
    for pool in _first_pools(new):
        for number in range(min(pool.target.fewest, pool.target.wanted)):
            if not capacity.assign_node(pool.role, number):
                lack = capacity.describe_lack(pool.role)
                raise ConfigError(f"{NO_ROOM_FOR_BOTH}: {lack}. Add a node, or start the cluster again with it")


def _first_pools(deployment: Deployment) -> tuple[Pool, ...]:
    """The pools of the first group, which is all that a deployment has at its smallest."""
    return next(iter(deployment.groups.values())).pools if deployment.groups else ()


def _behaviour(config: Config) -> object:
    """The keys that matter once it is known which checkpoint is meant."""
    return {key: value for key, value in model_keys(config).model_dump().items() if key not in ("model", "revision")}


def _bounded(rollout: Rollout) -> Config:
    return rollout.config.model_copy(update={"autoscale": rollout.autoscale})


def _with_kept_sizes(config: Config, sizes: dict[str, int], model: Model) -> Config:
    may_have_pool = model.spec.routed_layers or model.spec.memory_tables
    experts = sizes.get("experts", config.experts.workers) if may_have_pool else config.experts.workers
    config = with_sizes(config, sizes.get("attention", config.attention.workers), experts, sizes.get("prefill"))
    config = with_encoders(config, sizes.get("encoder") if can_take_images(config, model) else None)
    return config.model_copy(update={"groups": sizes.get("groups", config.groups)})
