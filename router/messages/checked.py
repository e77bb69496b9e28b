"""Requests that have been read and checked.

They stay serialized, because a parsed message can take many times its bytes, and only the sandbox needs its contents.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from google.protobuf.message import DecodeError, Message

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest, Tokens
from moesaic.router.messages.served_models import ServedModel, find_model, key_of_request
from moesaic.router.messages.text_limits import tokenize_limit
from moesaic.router.messages.validation import (
    MAX_REQUEST_BYTES,
    check_count,
    check_prompt_options,
    check_requests,
    check_size,
    check_tokens,
    constrains_text,
    has_images,
)

AnyMessage = TypeVar("AnyMessage", bound=Message)
Result = TypeVar("Result")
# Parses and checks what a client sent. It returns the id of the deployment that will answer, and the request in a form
# that is cheap to unpickle.
Reader: TypeAlias = Callable[[bytes, list[ServedModel]], tuple[str, Result]]


@dataclass(frozen=True)
class CheckedRequests:
    """Requests that have passed every check that needs no tokenizer, and that differ only in their prompts."""

    serialized: list[bytes]
    answers: int  # of all together
    priority: int
    has_schemas: bool
    is_portable: bool  # another model could answer it, since it has no image, and no token id is asked or given

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.serialized))

    def first(self) -> GenerateRequest:
        return GenerateRequest.FromString(self.serialized[0])

    def discard(self) -> None:
        """Free the contents, which a generation that has started no longer needs."""
        self.serialized.clear()


def checked_for_generating(requests: Sequence[GenerateRequest], model: ServedModel) -> CheckedRequests:
    check_requests(requests, model.vocab_size)
    first = requests[0]
    sampling = first.sampling
    names_tokens = first.token_ids or sampling.logit_bias or sampling.stop_token_ids or sampling.allowed_token_ids
    asks_for_tokens = first.return_token_ids or first.return_routed_experts or first.truncate_prompt_tokens
    scores_tokens = sampling.HasField("logprobs") or sampling.HasField("prompt_logprobs")
    return CheckedRequests(
        serialized=[request.SerializeToString() for request in requests],
        answers=len(requests) * (sampling.n or 1),
        priority=first.priority,
        has_schemas=constrains_text(first) or bool(first.tools),
        is_portable=len(requests) == 1
        and not (names_tokens or asks_for_tokens or scores_tokens or first.HasField("resume") or has_images(first)),
    )


def checked_for_tokenizing(request: GenerateRequest) -> bytes:
    check_size(request)
    check_prompt_options(request)
    return request.SerializeToString()


def checked_for_detokenizing(token_ids: Sequence[int], model: ServedModel) -> Sequence[int]:
    check_count("tokens", len(token_ids), "entries", tokenize_limit(model.context_tokens))
    check_tokens("tokens", token_ids, model.vocab_size)
    return array("i", token_ids)


# The readers of gRPC's messages


def read_generate(message: bytes, models: list[ServedModel]) -> tuple[str, CheckedRequests]:
    request = _parse(GenerateRequest, message)
    model = find_model(models, request.model, key_of_request(request), request.HasField("resume"))
    return model.id, checked_for_generating([request], model)


def read_tokenize(message: bytes, models: list[ServedModel]) -> tuple[str, bytes]:
    request = _parse(GenerateRequest, message)
    key = key_of_request(request) if request.user or request.messages else None
    return find_model(models, request.model, key).id, checked_for_tokenizing(request)


def read_detokenize(message: bytes, models: list[ServedModel]) -> tuple[str, Sequence[int]]:
    request = _parse(Tokens, message)
    model = find_model(models, request.model)
    return model.id, checked_for_detokenizing(request.token_ids, model)


def _parse(kind: type[AnyMessage], message: bytes) -> AnyMessage:
    check_count("the request", len(message), "bytes", MAX_REQUEST_BYTES)
    try:
        return kind.FromString(message)
    except DecodeError:  # also when the child's memory runs out
        raise InvalidRequestError(f"the request is not a valid {kind.__name__}, or has millions of parts") from None
