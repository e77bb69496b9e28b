"""The names under which a router serves models, as plain data that can be sent to the sandbox."""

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


@dataclass(frozen=True)
class ServedModels:
    """The models that a request may name. One that names none gets the first."""

    models: tuple[ServedModel, ...]

    def find(self, name: str | None = None) -> ServedModel:
        for model in self.models:
            if not name or name == model.name:
                return model
        served = ", ".join(f"'{model.name}'" for model in self.models)
        raise UnknownModelError(f"this cluster serves {served}, not '{name:.200}'", "model")
