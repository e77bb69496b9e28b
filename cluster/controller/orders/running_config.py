"""The config that would start what runs now."""

from moesaic.cluster.config.deployments import overlay
from moesaic.cluster.config.printing import joined
from moesaic.cluster.config.schema import AttentionBounds, AutoscaleConfig, Config, ExpertBounds, GroupBounds
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Deployment, Target
from moesaic.cluster.layout.beside import with_sizes


def running_config(state: ClusterState) -> Config:
    """It lists the deployments that get requests, with the sizes that their pools should have."""
    serving = [own for own in state.by_traffic if own.share] or [state.default_deployment]
    return joined(state.config, [(_with_present_sizes(own), own.share) for own in serving])


def _with_present_sizes(deployment: Deployment) -> Config:
    attention, experts, groups = deployment.targets
    changes = AutoscaleConfig(attention=AttentionBounds(standby=deployment.attention.standby))
    autoscale = overlay(deployment.config.autoscale, changes)
    if autoscale.enabled:
        changes = AutoscaleConfig(
            attention=AttentionBounds(min=attention.min, max=attention.max),
            experts=ExpertBounds(min=experts.min, max=experts.max) if experts.wanted else ExpertBounds(),
            groups=GroupBounds(min=groups.min, max=groups.max),
        )
        autoscale = overlay(autoscale, changes)

    def size(target: Target) -> int:
        """A paused autoscaler allows more than its maximum, but a start does not."""
        return min(target.wanted, target.max) if autoscale.enabled else target.wanted

    config = with_sizes(deployment.config, size(attention), size(experts))
    return config.model_copy(update={"groups": size(groups), "autoscale": autoscale})
