"""The kinds of worker."""

from enum import StrEnum


class Role(StrEnum):
    """A kind of worker, and the name of its pool. The values appear in `status` and in the metrics' labels."""

    ATTENTION = "attention"
    EXPERT = "expert"
    PREFILL = "prefill"  # an attention worker that only computes long prompts for the others
    ENCODER = "encoder"  # it turns images into rows

    @classmethod
    def is_prefill_id(cls, worker_id: str) -> bool:
        return worker_id.startswith(f"{cls.PREFILL}-")

    @property
    def attends(self) -> bool:
        """Whether its workers hold the dense weights and a KV cache."""
        return self.kind is Role.ATTENTION

    @property
    def kind(self) -> "Role":
        """The role whose program its workers run."""
        return Role.ATTENTION if self is Role.PREFILL else self

    @property
    def key(self) -> str:
        """The name of its section in the config, and of its fields in admin requests."""
        return "experts" if self is Role.EXPERT else self.value

    def worker_id(self, number: int) -> str:
        return f"{self}-{number}"
