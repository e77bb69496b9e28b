"""What each deployment has served and each tenant has used, in memory that does not grow with the router's age."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from moesaic.router.monitoring.ended_request import EndedRequest
from moesaic.router.monitoring.tally import Tally

KEEP_REMOVED_S = 15 * 60  # long enough for a last scrape
KEEP_IDLE_S = 24 * 3600
MAX_TENANT_TALLIES = 256  # a scrape is encoded on the event loop, so its size is a pause in every stream
OTHER_TENANTS = "(others)"
_MAX_RECENT_TENANTS = 32
_SWEEP_EVERY_S = 60


def model_of(deployment_id: str) -> str:
    return deployment_id.rpartition("@")[0]


@dataclass
class Recent:
    """The requests that have ended within one interval of the status page's history."""

    total: Tally = field(default_factory=Tally)
    deployments: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    tenants: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))

    def add(self, request: EndedRequest) -> None:
        self.total.add(request)
        if request.deployment:
            self.deployments[request.deployment].add(request)
        if request.tenant:
            has_room = request.tenant in self.tenants or len(self.tenants) < _MAX_RECENT_TENANTS
            self.tenants[request.tenant if has_room else OTHER_TENANTS].add(request)


class UsageBook:
    """The tallies by deployment and by tenant. Every key is a name that an operator chose."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.deployments: defaultdict[str, Tally] = defaultdict(Tally)  # by id
        self.tenants: defaultdict[tuple[str, str], Tally] = defaultdict(Tally)  # by tenant and model
        self._recent = Recent()
        self._clock = clock
        self._removed_s: dict[str, float] = {}  # by deployment
        self._used_s: dict[tuple[str, str], float] = {}  # for each key of `tenants`
        self._swept_s = clock()

    def add(self, request: EndedRequest) -> None:
        self.sweep()
        self._recent.add(request)
        if request.deployment:
            self.deployments[request.deployment].add(request)
        if request.tenant:
            key = request.tenant, model_of(request.deployment or "")
            if key not in self.tenants and len(self.tenants) >= MAX_TENANT_TALLIES:
                key = OTHER_TENANTS, ""
            self.tenants[key].add(request)
            self._used_s[key] = self._clock()

    def take_recent(self) -> Recent:
        """Return what has been added since the last call."""
        recent = self._recent
        self._recent = Recent()
        return recent

    def forget(self, deployment_id: str) -> None:
        self.sweep()
        self._removed_s[deployment_id] = self._clock()

    def sweep(self) -> None:
        """Drop the tallies of deployments that are gone, and of tenants that have long been idle."""
        now_s = self._clock()
        if now_s - self._swept_s < _SWEEP_EVERY_S:
            return
        self._swept_s = now_s
        for deployment_id, removed_s in list(self._removed_s.items()):
            if now_s - removed_s > KEEP_REMOVED_S:
                self.deployments.pop(deployment_id, None)
            if now_s - removed_s > KEEP_IDLE_S:  # only now, since a slow client's request can end after its deployment
                del self._removed_s[deployment_id]
        for key, used_s in list(self._used_s.items()):
            if now_s - used_s > KEEP_IDLE_S:
                del self.tenants[key], self._used_s[key]
