"""The names under which a router serves models, as plain data that can be sent to the sandbox."""

from collections.abc import Sequence
from dataclasses import dataclass

from moesaic.protos.errors import InvalidRequestError


class UnknownModelError(InvalidRequestError):
    """A request names a model that the router does not serve."""


@dataclass(frozen=True)
class ServedModel:
    """What checking a request needs to know about the deployment that will answer it."""

    name: str
    vocab_size: int
    context_tokens: int
    max_prompts: int  # in one request
    has_default_max_tokens: bool  # whether the operator has set one


def find_model(models: Sequence[ServedModel], name: str | None) -> ServedModel:
    """The model of that name, or the first if the request names none."""
    for model in models:
        if not name or name == model.name:
            return model
    served = ", ".join(f"'{model.name}'" for model in models)
    raise UnknownModelError(f"this cluster serves {served}, not '{name:.200}'", "model")
