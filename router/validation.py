"""Checking a request, and filling in its defaults."""

import math
import secrets
from collections.abc import Collection, Iterable

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest, Sampling

MAX_REQUEST_BYTES = 8 << 20
MAX_CHOICES = 128
MAX_ALTERNATIVES = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

# The lowest and the highest value of each number. None may be infinite.
_RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (1, math.inf),
    "temperature": (0, math.inf),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "logprobs": (0, MAX_ALTERNATIVES),
    "prompt_logprobs": (0, MAX_ALTERNATIVES),
    "n": (1, MAX_CHOICES),
}


def check_request(request: GenerateRequest, vocab_size: int) -> None:
    """All that can be checked before tokenizing, but for the ids of a prompt, which `check_tokens` is for."""
    if (size := request.ByteSize()) > MAX_REQUEST_BYTES:
        raise InvalidRequestError(f"the request has {size:,} bytes, and the limit is {MAX_REQUEST_BYTES:,}")
    given = [name for name in ("prompt", "messages", "token_ids") if getattr(request, name)]
    if not given:
        raise InvalidRequestError("the prompt is empty: set one of prompt, messages and token_ids")
    if len(given) > 1:
        raise InvalidRequestError(f"set only one of {' and '.join(given)}")

    sampling = request.sampling
    for field, value in sampling.ListFields():
        if field.name in _RANGES:
            _check_range(field.name, value, *_RANGES[field.name])
    if sampling.HasField("top_p") and not sampling.top_p:
        raise InvalidRequestError("top_p must be above 0")
    if len(sampling.stop) > MAX_STOPS:
        raise InvalidRequestError(f"stop has {len(sampling.stop)} strings, and the limit is {MAX_STOPS}")
    for stop in sampling.stop:
        _check_range("the length of a stop string", len(stop), 1, MAX_STOP_LENGTH)
    for name in ("stop_token_ids", "logit_bias"):
        if len(token_ids := getattr(sampling, name)) > vocab_size:
            raise InvalidRequestError(f"{name} has {len(token_ids)} entries, more than the {vocab_size} tokens")
        check_tokens(name, token_ids, vocab_size)
    for token_id, bias in sampling.logit_bias.items():
        _check_range(f"the logit_bias of token {token_id}", bias, -100, 100)


def check_tokens(name: str, token_ids: Collection[int], vocab_size: int) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < vocab_size:
            raise InvalidRequestError(f"{name} holds token id {token_id}, but ids run from 0 to {vocab_size - 1}")


def check_length(prompt_tokens: int, sampling: Sampling, limit: int, limit_name: str) -> None:
    if not prompt_tokens:
        raise InvalidRequestError("the prompt is empty once tokenized")
    output_tokens = sampling.max_tokens or 1
    if prompt_tokens + output_tokens > limit:
        output = f"max_tokens of {output_tokens}" if sampling.max_tokens else "1 of output"
        raise InvalidRequestError(
            f"a prompt of {prompt_tokens} tokens plus {output} exceeds {limit_name} of {limit} tokens"
        )


def with_defaults(sampling: Sampling, room: int, eos_ids: Iterable[int]) -> Sampling:
    """`sampling` as a worker needs it. `room` is the most tokens that the answer could have."""
    filled = Sampling(max_tokens=room, temperature=1, top_p=1, repetition_penalty=1, n=1, seed=secrets.randbits(63))
    filled.MergeFrom(sampling)
    if not filled.ignore_eos:
        filled.stop_token_ids.extend(eos_ids)
    return filled


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not (math.isfinite(value) and low <= value <= high):
        expected = f"from {low} to {high}" if math.isfinite(high) else f"a finite number of at least {low}"
        raise InvalidRequestError(f"{name} must be {expected}, not {value}")
