"""The bodies of the OpenAI routes, and the requests that they stand for.

Null means unset. A field that is not implemented is refused by name, unless it is empty or cannot change the output.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.protos.suggestions import did_you_mean
from moesaic.router.api.http.errors import UnknownModelError
from moesaic.router.messages.build_request import Prompt, RequestOptions, build_request
from moesaic.router.messages.checked import (
    CheckedRequests,
    Rules,
    checked,
    checked_for_detokenizing,
    checked_for_tokenizing,
)
from moesaic.router.messages.json_limits import json_shape
from moesaic.router.messages.validation import (
    MAX_MESSAGES,
    MAX_STOPS,
    MAX_TOKEN_ENTRIES,
    MAX_TOOLS,
    check_count,
    check_options_size,
)

MAX_CONTAINERS = 1 << 18  # the JSON objects and arrays of a body

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_MOST_ENTRIES = {
    "messages": MAX_MESSAGES,
    "tools": MAX_TOOLS,
    "stop": MAX_STOPS,
    "logit_bias": MAX_TOKEN_ENTRIES,
    "stop_token_ids": MAX_TOKEN_ENTRIES,
}
_HARMLESS = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
_NEUTRAL: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "best_of": [1],
    "cache_prompt": [True],
    "continue_final_message": [False],
    "echo": [False],
    "function_call": ["none"],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "modalities": [["text"]],
    "skip_special_tokens": [True],
    "suffix": [""],
    "typical_p": [1],
    "use_beam_search": [False],
    "verbosity": ["medium"],
    # These ask for something even when they are empty.
    "allowed_token_ids": [],
    "guided_choice": [],
    "guided_json": [],
    "web_search_options": [],
}


@dataclass(frozen=True)
class ReplyFormat:
    """What a body says about its reply, and the core does not need to know."""

    stream: bool
    include_usage: bool
    continuous_usage: bool
    logprobs: bool
    answers_per_prompt: int
    echo: bool = False
    only_echo: bool = False  # it scores the prompt and wants no answer
    scores_per_prompt_token: int = 0


def check_model(name: str | None, served: str) -> None:
    if name and name != served:
        raise UnknownModelError(f"this cluster serves '{served}', not '{name:.200}'", "model")


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None

    @classmethod
    def parse(cls, content: bytes, rules: Rules) -> Self:
        if content.count(b"[") + content.count(b"{") > MAX_CONTAINERS:
            check_count("the body", json_shape(content).containers, "JSON objects and arrays", MAX_CONTAINERS)
        try:
            value = pydantic_core.from_json(content.removeprefix(b"\xef\xbb\xbf"))
        except ValueError as cause:
            raise InvalidRequestError(f"the body is not valid JSON: {cause}") from None
        if not isinstance(value, dict):
            raise InvalidRequestError("the body must be a JSON object")
        for name, limit in _MOST_ENTRIES.items():  # first, since validating them takes long
            if isinstance(value.get(name), list | dict):
                check_count(name, len(value[name]), "entries", limit)
        try:
            body = cls.model_validate({name: field for name, field in value.items() if field is not None})
        except ValidationError as errors:
            error = errors.errors()[0]
            raise InvalidRequestError(f"{error['loc'][0]}: {error['msg']}", str(error["loc"][0])) from None
        for name, field in (body.model_extra or {}).items():
            if name not in _HARMLESS and field not in _NEUTRAL.get(name, ([], {})):
                hint = "" if name in _NEUTRAL else did_you_mean(name, cls.model_fields)
                raise InvalidRequestError(f"'{name:.200}' is not supported{hint}", name[:200])
        check_model(body.model, rules.model)
        return body


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Sampled(BaseModel):
    """The fields that have the same name and meaning in gRPC."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    n: int | None = None
    priority: int | None = None


class GenerationBody(Body, Sampled):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: dict[str, Any] = {"type": "text"}

    def _format(self, logprobs: bool) -> ReplyFormat:
        options = self.stream_options
        return ReplyFormat(
            self.stream, bool(options.include_usage), bool(options.continuous_usage_stats), logprobs, self.n or 1
        )

    def _options(self) -> RequestOptions:
        options: Any = {name: value for name in Sampled.model_fields if (value := getattr(self, name)) is not None}
        if self.top_k == -1:  # vLLM's word for all
            options["top_k"] = 0
        if not self.stop:
            options.pop("stop", None)
        typed: RequestOptions = options | {"json_schema": self._schema()}
        return typed

    def _schema(self) -> Any:
        match self.response_format:
            case {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
        raise InvalidRequestError(
            "response_format must be of type text, json_object, or json_schema with json_schema.schema",
            "response_format",
        )


class Conversation(BaseModel):
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class ChatBody(GenerationBody, Conversation):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["auto", "required", "none"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None

    @classmethod
    def read(cls, content: bytes, rules: Rules) -> tuple[CheckedRequests, ReplyFormat]:
        body = cls.parse(content, rules)
        return checked([body._request()], rules), body._format(body.logprobs)

    def _request(self) -> GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        options = self._options()
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        options["tools"], options["tool_choice"] = self.tools, self.tool_choice
        options["parallel_tool_calls"], options["template_options"] = (
            self.parallel_tool_calls,
            self.chat_template_kwargs,
        )
        if self.reasoning_effort:
            options["template_options"] = {"reasoning_effort": self.reasoning_effort} | (
                self.chat_template_kwargs or {}
            )
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        return build_request(self.messages, options)


class CompletionBody(GenerationBody):
    prompt: str | list[Any]
    logprobs: int | None = None
    echo: bool = False

    @classmethod
    def read(cls, content: bytes, rules: Rules) -> tuple[CheckedRequests, ReplyFormat]:
        body = cls.parse(content, rules)
        scores = body.logprobs + 1 if body.echo and body.logprobs is not None else 0
        form = replace(
            body._format(body.logprobs is not None),
            echo=body.echo,
            only_echo=body._only_echo,
            scores_per_prompt_token=scores,
        )
        return checked(body._requests(rules), rules), form

    @property
    def _only_echo(self) -> bool:
        return self.echo and self.max_tokens == 0

    def _prompts(self, most: int) -> list[Prompt]:
        """`prompt` is a text, a list of ids, or a list of either."""
        prompt = self.prompt
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts: list[Any] = list(prompt) if several else [prompt]
        if len(prompts) > most:
            raise InvalidRequestError(f"prompt has {len(prompts):,} entries, and the limit is {most:,}", "prompt")
        if not all(isinstance(one, str) or (isinstance(one, list) and {*map(type, one)} <= {int}) for one in prompts):
            sample = json.dumps(prompt[:3])[:60]
            raise InvalidRequestError(f"prompt must be a text, token ids, or a list of either, not {sample}", "prompt")
        return prompts

    def _requests(self, rules: Rules) -> list[GenerateRequest]:
        options = self._options()
        options["logprobs"], options["prompt_logprobs"] = self.logprobs, self.logprobs if self.echo else None
        if self._only_echo:
            options["max_tokens"] = 1
        elif self.max_tokens is None and not rules.has_default_max_tokens:
            options["max_tokens"] = max(_COMPLETION_TOKENS, self.min_tokens or 0)
        common = build_request("", options)
        requests = [build_request(prompt, {}) for prompt in self._prompts(rules.max_prompts)]
        if len(requests) > 1:
            check_options_size(len(requests) * common.ByteSize())
        for request in requests:
            request.MergeFrom(common)
        return requests


class TokenizeBody(Body, Conversation):
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool = True

    @classmethod
    def read(cls, content: bytes, rules: Rules) -> tuple[bytes, bool]:
        """The request, and whether special tokens are added to it."""
        body = cls.parse(content, rules)
        return checked_for_tokenizing(body._request()), body.add_special_tokens

    def _request(self) -> GenerateRequest:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("set one of prompt and messages", "prompt")
        options: RequestOptions = {"tools": self.tools, "template_options": self.chat_template_kwargs}
        return build_request(self.messages or self.prompt or "", options)


class DetokenizeBody(Body):
    tokens: list[StrictInt] = Field(fail_fast=True)

    @classmethod
    def read(cls, content: bytes, rules: Rules) -> Sequence[int]:
        return checked_for_detokenizing(cls.parse(content, rules).tokens, rules)
