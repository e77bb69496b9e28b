"""How many workers may share a request, along each dimension."""

from typing import NamedTuple, Protocol

# Each worker's part must outweigh the messages. Both are in steps, whose size follows the device's speed.
_PROMPT_STEPS_PER_WORKER = 0.5
_CONTEXT_STEPS_PER_WORKER = 8


class _Settings(Protocol):
    """As much of `DeploymentSettings` as matters here."""

    @property
    def split(self) -> int: ...
    @property
    def step_tokens(self) -> int: ...
    @property
    def separable_heads(self) -> int: ...


class Degrees(NamedTuple):
    """How many workers share a request's prompt tokens, and how many its heads. Both include its own worker."""

    by_tokens: int
    by_heads: int


def choose_degrees(settings: _Settings, uncached_tokens: int, context_tokens: int, idle: int) -> Degrees:
    """Choose how widely to split a request. Only `idle` workers help, so a busy cluster loses no throughput."""
    most = min(settings.split, 1 + idle)
    by_tokens = min(int(uncached_tokens / (_PROMPT_STEPS_PER_WORKER * settings.step_tokens)), most)
    by_heads = min(context_tokens // (_CONTEXT_STEPS_PER_WORKER * settings.step_tokens), most)
    dividing = (parts for parts in range(by_heads, 1, -1) if not settings.separable_heads % parts)
    return Degrees(max(by_tokens, 1), next(dividing, 1))
