"""The config that would start what runs now."""

from moesaic.cluster.config.printing import joined
from moesaic.cluster.config.schema import Config
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Deployment
from moesaic.cluster.download.model_folder import is_from_hub
from moesaic.cluster.layout.pool_sizes import with_encoders, with_sizes


def running_config(state: ClusterState) -> Config:
    """It lists the deployments that get requests, with the sizes that their pools should have."""
    serving = [own for own in state.by_traffic if own.share] or [state.default_deployment]
    return joined(state.config, [(_with_present_sizes(own), own.share) for own in serving])


def _with_present_sizes(deployment: Deployment) -> Config:
    sizes = deployment.starting_sizes
    config = with_sizes(deployment.config, sizes["attention"], sizes["experts"], sizes.get("prefill"))
    config = with_encoders(config, sizes.get("encoder"))
    if not is_from_hub(config.model, folder := deployment.settings.folder):  # its path may have been relative
        router = config.router.model_copy(update={"model_name": deployment.name})
        config = config.model_copy(update={"model": str(folder), "router": router})
    drafting = deployment.layout.attention.speculation
    if drafting.draft_folder and not is_from_hub(drafting.draft_source, drafting.draft_folder):
        speculation = config.speculation.model_copy(update={"draft_model": str(drafting.draft_folder)})
        config = config.model_copy(update={"speculation": speculation})
    return config.model_copy(update={"groups": sizes["groups"], "autoscale": deployment.present_autoscale})
