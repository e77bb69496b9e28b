"""Building a `GenerateRequest` from plain Python values."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest, Message, Sampling

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Prompt: TypeAlias = str | Messages | Sequence[int]


class SamplingOptions(TypedDict, total=False):
    """The fields of `Sampling` in inference.proto, which documents them. None means unset."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    n: int | None


def build_request(prompt: Prompt, options: SamplingOptions) -> GenerateRequest:
    """`prompt` is a text, a list of chat messages or a list of token ids."""
    request = GenerateRequest(sampling=_sampling(options))
    try:
        if isinstance(prompt, str):
            request.prompt = prompt
        elif any(isinstance(item, Mapping) for item in prompt):
            request.messages.extend(map(_message, prompt))
        else:
            request.token_ids.extend(prompt)  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"the prompt is not a text, messages or 32-bit token ids: {error}") from None
    return request


def _sampling(options: SamplingOptions) -> Sampling:
    sampling = Sampling()
    for name, value in options.items():
        if name not in SamplingOptions.__annotations__:
            nearest = difflib.get_close_matches(name, SamplingOptions.__annotations__, n=1, cutoff=0)[0]
            raise InvalidRequestError(f"'{name}' is not a sampling option; the nearest is '{nearest}'")
        field: dict[str, Any] = {name: [value] if name == "stop" and isinstance(value, str) else value}
        try:
            sampling.MergeFrom(Sampling(**field))
        except (AttributeError, TypeError, ValueError) as error:
            raise InvalidRequestError(f"{name} cannot be {value!r}: {error}") from None
    return sampling


def _message(message: Any) -> Message:
    if not isinstance(message, Mapping):
        raise InvalidRequestError(f"a message must have a role and content, not be {message!r}")
    if extra := [key for key, value in message.items() if value and key not in ("role", "content")]:
        raise InvalidRequestError(f"the message field '{extra[0]}' is not supported")
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = "\n".join(map(_text_of_part, content))
    return Message(role=message.get("role"), content=content)


def _text_of_part(part: Any) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if kind != "text" or not isinstance(text := part.get("text"), str):
        raise InvalidRequestError(f"content parts must be {{'type': 'text', 'text': ...}}, and one is of type '{kind}'")
    return text
