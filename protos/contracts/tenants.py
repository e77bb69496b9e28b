"""Those who share a cluster."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tenant:
    """The holder of one API key."""

    name: str
    key: str = field(default="", repr=False)
    admin: bool = False
    share: float = 1.0
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
