"""An order to deploy a model, from when it is accepted until it is done or has failed."""

from dataclasses import dataclass, field
from enum import Enum

from moesaic.cluster.config.schema import AutoscaleConfig, Config
from moesaic.cluster.controller.state.groups import Record


class Phase(Enum):
    """How far a rollout has come."""

    OPENING = "opening the checkpoint"
    STARTING = "starting its workers"
    TAKING_OVER = "taking over worker by worker, since there is no room for both"
    SWITCHING = "telling the routers"
    DONE = "done"
    FAILED = "failed"


@dataclass(eq=False)
class Rollout(Record):
    """Everything that the controller knows about one such order."""

    id: str
    number: int  # of its deployment, which exists only once the checkpoint has been opened
    name: str
    config: Config
    share: float | None  # None if it replaces all that its name serves
    kept_sizes: dict[str, int]  # to which an operator or the autoscaler had brought what it replaces
    autoscale: AutoscaleConfig  # likewise with its bounds
    phase: Phase = Phase.OPENING
    failure: str = ""
    # In a takeover, by deployment: the sizes that the new one grows to, or that an old one goes back to on a failure.
    full_sizes: dict[int, dict[str, int]] = field(default_factory=dict)

    @property
    def is_running(self) -> bool:
        return self.phase not in (Phase.DONE, Phase.FAILED)
