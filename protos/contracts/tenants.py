"""Those who share a cluster."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tenant:
    """A user or a service, with its API keys. They all count against the same limits."""

    name: str
    key: str = field(default="", repr=False)
    admin: bool = False
    share: float = 1.0
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    other_keys: tuple[str, ...] = field(default=(), repr=False)  # which may do all that `key` may
    read_only_keys: tuple[str, ...] = field(default=(), repr=False)  # which may only look at the cluster

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key, *self.other_keys) if self.key else ()

    @property
    def only_looks(self) -> bool:
        return bool(self.read_only_keys) and not self.key
