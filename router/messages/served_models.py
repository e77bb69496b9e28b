"""The names under which a router serves models, as plain data that can be sent to the sandbox."""

import hashlib
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest

_USER_FIELDS = ("user", "safety_identifier", "prompt_cache_key")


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
    id: str = ""
    share: float = 1.0  # of its name's new requests; 0 while it drains
    is_passed_over: bool = False  # it has no worker, and another of its name has


def find_model(
    models: Sequence[ServedModel], name: str | None, sticky_key: str | None = None, resumes: bool = False
) -> ServedModel:
    """The deployment for a request that gives this name or id. Without either, it gets the first name.

    Among a name's deployments, the key decides, or without one the largest share. They are listed newest first, so a
    new deployment keeps its keys when its share grows. One that drains takes only a stream that `resumes`.
    """
    name = name or next(model.name for model in models if model.share)
    named = [model for model in models if model.name == name and model.share]
    if len(named) > 1 and sticky_key is not None:
        digest = hashlib.blake2b(f"{name}\n{sticky_key}".encode(errors="replace"), digest_size=8).digest()
        point = int.from_bytes(digest) / 2**64
        for model in named:
            point -= model.share
            if point < 0 and not model.is_passed_over:
                return model
    if named:
        return max(named, key=lambda model: (not model.is_passed_over, model.share))
    for model in models:
        if model.id == name and (model.share or resumes):
            return model
    served = ", ".join(dict.fromkeys(f"'{model.name}'" for model in models if model.share))
    raise UnknownModelError(f"this cluster serves {served}, not '{name:.200}'", "model")


def key_of_request(request: GenerateRequest) -> str:
    """The sticky key, which keeps one user or else one conversation on one deployment. A lone prompt's is random."""
    first = next((message.content for message in request.messages if message.role == "user"), "")
    return request.user or first or secrets.token_hex(8)


def key_of_body(body: Mapping[str, Any], messages: Any) -> str:
    """As `key_of_request`, for the JSON of any HTTP API, which may not have been checked yet."""
    metadata = body.get("metadata")
    users = [*map(body.get, _USER_FIELDS), metadata.get("user_id") if isinstance(metadata, dict) else None]
    first = next((own.get("content") for own in _objects(messages) if own.get("role") == "user"), messages)
    if isinstance(first, list):
        first = "".join(own["text"] for own in _objects(first) if isinstance(own.get("text"), str))
    return next((key for key in (*users, first) if key and isinstance(key, str)), None) or secrets.token_hex(8)


def _objects(value: Any) -> Iterable[dict[str, Any]]:
    return (own for own in value if isinstance(own, dict)) if isinstance(value, list) else ()
