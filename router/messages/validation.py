"""The limits on a request, and the checks of its fields."""

import math
import re
from collections.abc import Collection, Sequence

from moesaic.protos.errors import ContextLengthError, InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest, Sampling
from moesaic.router.messages.request_size import MAX_REQUEST_BYTES as MAX_REQUEST_BYTES

MAX_CHOICES = 128
MAX_ALTERNATIVES = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_MESSAGES = 16384
MAX_EARLIER_CALLS = 16384  # in all messages together
MAX_IMAGES = 100
MAX_TOOLS = 512
MAX_SCHEMA_BYTES = 1 << 20  # of the response's and all tools' together
MAX_OPTIONS_BYTES = 2 << 20  # counted once for each prompt
MAX_PRIORITY = 100
MAX_TOKEN_ENTRIES = 1 << 15  # of each of logit_bias, stop_token_ids and allowed_token_ids
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 128
MAX_SALT_LENGTH = 1024
MAX_EFFORT_LENGTH = 64
MAX_TEXT_CHOICES = 8192  # of structured_outputs
MAX_REGEX_LENGTH = 4096
MAX_GRAMMAR_LENGTH = 1 << 18

TOOL_NAME = r"[\w.:/-]{1,128}"
_TOOL_NAME = re.compile(TOOL_NAME, re.ASCII)

# The lowest and the highest value of each number. None may be infinite.
_RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (1, math.inf),
    "min_tokens": (0, math.inf),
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
    "thinking_token_budget": (-1, math.inf),  # vLLM's -1 means no budget
}


def check_requests(requests: Sequence[GenerateRequest], vocab_size: int) -> None:
    """Check all that can be checked before tokenizing. The requests differ only in their prompts."""
    for request in requests:
        check_size(request)
        check_prompt_options(request)
        given = [name for name in ("prompt", "messages", "token_ids") if getattr(request, name)]
        if not given:
            raise InvalidRequestError("the prompt is empty: give some text, messages or token ids")
        if len(given) > 1:
            raise InvalidRequestError(f"set only one of {' and '.join(given)}")
    _check_range("priority", request.priority, -MAX_PRIORITY, MAX_PRIORITY)
    check_count("cache_salt", len(request.cache_salt), "characters", MAX_SALT_LENGTH)
    _check_structure(request)
    _check_tools(request)
    _check_sampling(request.sampling, vocab_size)
    check_options_size(len(requests) * (request.sampling.ByteSize() + len(request.cache_salt)))


def constrains_text(request: GenerateRequest) -> bool:
    """Whether the answer's text must follow a schema, a list of choices, a regular expression or a grammar."""
    return bool(request.json_schema) or request.HasField("structured_outputs")


def check_prompt_options(request: GenerateRequest) -> None:
    """Check the fields that say how the prompt is rendered and tokenized."""
    check_count("reasoning_effort", len(request.reasoning_effort), "characters", MAX_EFFORT_LENGTH)
    kept = request.truncate_prompt_tokens
    if request.HasField("truncate_prompt_tokens") and kept < 1 and kept != -1:
        raise InvalidRequestError(
            f"truncate_prompt_tokens must be -1 or at least 1, not {kept}", "truncate_prompt_tokens"
        )
    _check_images(request)
    if not request.continue_final_message:
        return
    if not request.messages:
        problem = "needs messages, not a plain prompt"
    elif request.add_generation_prompt:
        problem = "cannot go with add_generation_prompt, which starts a new message"
    elif request.messages[-1].role.strip().lower() not in ("assistant", "user") or request.messages[-1].tool_calls:
        problem = "needs a last message from the assistant or the user, without tool calls"
    else:
        return
    raise InvalidRequestError(f"continue_final_message {problem}", "continue_final_message")


def image_files(request: GenerateRequest) -> list[bytes]:
    return [image.data for message in request.messages for image in message.images]


def has_images(request: GenerateRequest) -> bool:
    return any(message.images for message in request.messages)


def _check_images(request: GenerateRequest) -> None:
    check_count("messages", sum(len(message.images) for message in request.messages), "images", MAX_IMAGES)
    for message in (own for own in request.messages if own.images):
        if request.truncate_prompt_tokens:
            raise InvalidRequestError(
                "truncate_prompt_tokens cannot go with images, since it could cut one", "truncate_prompt_tokens"
            )
        positions = [0, *(image.position for image in message.images), len(message.content)]
        if positions != sorted(positions):
            raise InvalidRequestError(
                f"the positions of a message's images must be in order, and from 0 to the {positions[-1]:,} characters"
                f" of its content, not {positions[1:-1]}",
                "messages",
            )


def check_options_size(size_bytes: int) -> None:
    check_count("the options, counted once for each prompt,", size_bytes, "bytes", MAX_OPTIONS_BYTES)


def check_size(request: GenerateRequest) -> None:
    check_count("messages", len(request.messages), "entries", MAX_MESSAGES)
    check_count("messages", sum(len(one.tool_calls) for one in request.messages), "tool calls", MAX_EARLIER_CALLS)
    check_count("tools", len(request.tools), "entries", MAX_TOOLS)
    check_count("the request", request.ByteSize(), "bytes", MAX_REQUEST_BYTES)
    schemas = [request.json_schema, *(tool.parameters for tool in request.tools)]
    check_count("the schema", sum(map(len, schemas)), "bytes", MAX_SCHEMA_BYTES)


def _check_structure(request: GenerateRequest) -> None:
    if not request.HasField("structured_outputs"):
        return
    structure = request.structured_outputs
    if len(structure.ListFields()) != 1 or request.json_schema:
        raise InvalidRequestError(
            "structured_outputs needs a choice, a regex or a grammar that is not empty, and no other of them or schema",
            "structured_outputs",
        )
    check_count("structured_outputs", len(structure.choice), "choices", MAX_TEXT_CHOICES)
    check_count("structured_outputs", len(structure.regex), "characters in its regex", MAX_REGEX_LENGTH)
    check_count("structured_outputs", len(structure.grammar), "characters in its grammar", MAX_GRAMMAR_LENGTH)
    check_count("structured_outputs", structure.ByteSize(), "bytes", MAX_SCHEMA_BYTES)


def _check_tools(request: GenerateRequest) -> None:
    names = [tool.name for tool in request.tools]
    choice = request.tool_choice
    if choice.mode not in ("", "auto", "required", "none"):
        raise InvalidRequestError(f"tool_choice must be auto, required or none, not '{choice.mode}'", "tool_choice")
    if choice.name and (choice.name not in names or choice.mode == "none"):
        raise InvalidRequestError(f"tool_choice names '{choice.name}', which is not among the tools", "tool_choice")
    if choice.mode == "required" and not names:
        raise InvalidRequestError("tool_choice is required, but there are no tools", "tool_choice")
    if names and not request.messages:
        raise InvalidRequestError("tools need messages, not a plain prompt", "tools")
    if len(set(names)) < len(names) or not all(map(_TOOL_NAME.fullmatch, names)):
        raise InvalidRequestError("tools need different names of 1 to 128 letters, digits and '_.:/-'", "tools")
    if request.sampling.ignore_eos and (constrains_text(request) or (names and choice.mode != "none")):
        raise InvalidRequestError(
            "ignore_eos cannot go with a schema or tools, or with structured_outputs, which decide where an answer ends"
        )


def _check_sampling(sampling: Sampling, vocab_size: int) -> None:
    for field, value in sampling.ListFields():
        if field.name in _RANGES:
            _check_range(field.name, value, *_RANGES[field.name])
    if sampling.max_tokens and sampling.min_tokens > sampling.max_tokens:
        raise InvalidRequestError(f"min_tokens is {sampling.min_tokens}, which is above max_tokens", "min_tokens")
    check_count("stop", len(sampling.stop), "strings", MAX_STOPS)
    for stop in sampling.stop:
        _check_range("the length of a stop string", len(stop), 1, MAX_STOP_LENGTH)
    check_count("bad_words", len(sampling.bad_words), "entries", MAX_BAD_WORDS)
    for word in sampling.bad_words:
        _check_range("the length of an entry of bad_words", len(word), 1, MAX_BAD_WORD_LENGTH)
    for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
        token_ids = getattr(sampling, name)
        check_count(name, len(token_ids), "entries", MAX_TOKEN_ENTRIES)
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
        raise ContextLengthError(
            f"This model's maximum context length is {limit} tokens:"
            f" a prompt of {prompt_tokens} tokens plus {output} exceeds {limit_name} of {limit} tokens"
        )


def check_count(name: str, count: int, unit: str, limit: int) -> None:
    if count > limit:
        raise InvalidRequestError(f"{name} has {count:,} {unit}, and the limit is {limit:,}", _param(name))


def _param(name: str) -> str | None:
    return name if name.isidentifier() else None


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not (math.isfinite(value) and low <= value <= high):
        expected = f"from {low} to {high}" if math.isfinite(high) else f"a finite number of at least {low}"
        raise InvalidRequestError(f"{name} must be {expected}, not {value}", _param(name))
