"""Checking and accepting the orders to deploy and to undeploy. A refused order changes nothing."""

import logging

from moesaic.cluster.config.deployments import deployment_config, differences, overlay
from moesaic.cluster.config.loader import parse_config
from moesaic.cluster.config.schema import MAX_DEPLOYMENTS, Config, ModelKeys, or_auto
from moesaic.cluster.controller.rollouts.progress import fail_rollout, retire
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Deployment, Stage
from moesaic.cluster.controller.state.rollout import Phase, Rollout
from moesaic.protos.admin_pb2 import DeployRequest, UndeployRequest
from moesaic.protos.contracts.settings import deployment_id
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.process.logs import log_event

logger = logging.getLogger(__name__)

_KEPT_ROLLOUTS = 10


def deploy(state: ClusterState, order: DeployRequest) -> None:
    if any(rollout.id == order.rollout_id for rollout in state.rollouts):
        return
    if not state.has_started or state.is_stopping:
        raise InvalidRequestError(f"the cluster is {'stopping' if state.is_stopping else 'still starting'}")
    if running := state.rollout:
        own = deployment_id(running.name, running.number)
        raise InvalidRequestError(f"{own} is still being deployed: wait for it, or undeploy it")
    if len(state.deployments) >= MAX_DEPLOYMENTS:
        raise InvalidRequestError(f"a cluster can have at most {MAX_DEPLOYMENTS} deployments: undeploy one first")
    if not order.model.strip():
        raise InvalidRequestError("give the model to deploy: a Hugging Face id or a folder")
    given = parse_config(order.settings, "the settings", [f"model={order.model}"])
    _refuse_cluster_keys(state, given)
    alike = [own for own in state.by_traffic if given.model in (own.config.model, str(own.settings.folder))]
    name = order.name.strip() or or_auto(given.router.model_name, "") or _usual_name(alike, given.model)
    serving = [own for own in state.by_traffic if own.name == name and own.share]
    if order.HasField("share") and not 0 < order.share <= 1:
        raise InvalidRequestError(f"share must be above 0 and at most 1, such as 0.1 for a tenth, not {order.share:g}")
    share = order.share if 0 < order.share < 1 else None
    if share and not serving:
        raise InvalidRequestError(f"nothing is served as '{name}' that could give up a share; {_choices(state)}")

    base = next((own for own in (*alike, *serving) if own.name == name), None)
    inherits = base and not order.from_defaults
    config = deployment_config(state.config, name, given, base.config if base and inherits else None)
    kept_sizes = {}
    autoscale = config.autoscale
    if inherits and serving and not share:
        kept_sizes = _sizes_to_keep(serving[0], given)
        if base is serving[0]:
            autoscale = overlay(serving[0].present_autoscale, given.autoscale)
    rollout = Rollout(order.rollout_id, state.next_number, name, config, share, kept_sizes, autoscale)
    state.next_number += 1
    state.rollouts = [*state.rollouts, rollout][-_KEPT_ROLLOUTS:]
    log_event(logger, "deploying", deployment=deployment_id(name, rollout.number), model=given.model)


def undeploy(state: ClusterState, order: UndeployRequest) -> None:
    running = state.rollout if state.rollout and state.rollout.phase is not Phase.SWITCHING else None
    if running and order.deployment == deployment_id(running.name, running.number):
        fail_rollout(state, "it was undeployed")
        if not any(own.id == order.deployment for own in state.by_traffic):  # or else the rollout was to use it again
            return
        running = None
    if not order.deployment:
        raise InvalidRequestError(f"give the deployment to remove; {_choices(state)}")
    deployment = find_deployment(state, order.deployment)
    if running and running.name == deployment.name:
        raise InvalidRequestError(
            f"{deployment_id(running.name, running.number)} is being deployed: undeploy that first"
        )
    if deployment.stage is not Stage.SERVING:
        return
    if not any(own.stage is Stage.SERVING and own is not deployment for own in state.deployments.values()):
        raise InvalidRequestError(f"{deployment.id} is the last deployment: deploy another first, or stop the cluster")
    fallback = state.config.router.fallback
    if fallback.model == deployment.name and not (fallback.address or fallback.url) and round(deployment.share, 9) == 1:
        raise InvalidRequestError(f"{deployment.id} is the fallback: first run reload --set router.fallback.model=")
    retire(state, deployment)


def find_deployment(state: ClusterState, given: str) -> Deployment:
    """By its id, or by a name that only one serves. Without either, it is the default deployment."""
    if not given:
        return state.default_deployment
    found = [own for own in state.by_traffic if own.id == given]
    found = found or [own for own in state.by_traffic if own.name == given and own.stage is Stage.SERVING]
    if not found:
        raise InvalidRequestError(f"there is no deployment '{given:.200}'; {_choices(state)}")
    if len(found) > 1:
        raise InvalidRequestError(
            f"'{given}' has several deployments: give one of {', '.join(own.id for own in found)}"
        )
    return found[0]


def _choices(state: ClusterState) -> str:
    return f"the cluster has {', '.join(own.id for own in state.by_traffic)}"


def _usual_name(alike: list[Deployment], model: str) -> str:
    names = sorted({own.name for own in alike})
    if len(names) > 1 and model not in names:
        raise InvalidRequestError(f"{model} is served as {' and as '.join(names)}: give the name to deploy it under")
    return names[0] if len(names) == 1 else model


def _refuse_cluster_keys(state: ClusterState, given: Config) -> None:
    """They may be repeated, so that the file that started the cluster can be used again."""
    for key in differences(given, state.config):
        if key.partition(".")[0] not in ModelKeys.model_fields and key != "router.model_name":
            raise InvalidRequestError(f"{key} belongs to the whole cluster, so a deployment cannot change it")


def _sizes_to_keep(replaced: Deployment, given: Config) -> dict[str, int]:
    is_given = {
        "attention": "workers" in given.attention.model_fields_set,
        "experts": "workers" in given.experts.model_fields_set,
        "prefill": "workers" in given.prefill.model_fields_set,
        "encoder": "workers" in given.encoder.model_fields_set,
        "groups": "groups" in given.model_fields_set,
    }
    resized = [own.key for own in replaced.targets if own.grown or own.shrunk]
    return {key: replaced.starting_sizes[key] for key in resized if not is_given[key]}
