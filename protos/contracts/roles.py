"""The kinds of worker."""

from enum import StrEnum


class Role(StrEnum):
    """A kind of worker, and the name of its pool. The values appear in `status` and in the metrics' labels."""

    ATTENTION = "attention"
    EXPERT = "expert"

    @property
    def key(self) -> str:
        """The name of its section in the config, and of its fields in admin requests."""
        return "experts" if self is Role.EXPERT else "attention"

    def worker_id(self, number: int) -> str:
        return f"{self}-{number}"
