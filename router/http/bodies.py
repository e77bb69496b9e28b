"""The bodies of the OpenAI routes, and the requests that they stand for.

Null means unset. A field that is not implemented is refused by name, unless it cannot change the output.
"""

import json
from typing import Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.router.requests import Prompt, RequestOptions, build_request
from moesaic.router.validation import (
    MAX_MESSAGES,
    MAX_REQUEST_BYTES,
    MAX_STOPS,
    MAX_TOKEN_ENTRIES,
    MAX_TOOLS,
    check_count,
)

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
    "functions": [[]],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "modalities": [["text"]],
    "skip_special_tokens": [True],
    "suffix": [""],
    "typical_p": [1],
    "use_beam_search": [False],
    "verbosity": ["medium"],
}


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            value = pydantic_core.from_json(content.removeprefix(b"\xef\xbb\xbf"))
        except ValueError as cause:
            raise InvalidRequestError(f"the body is not valid JSON: {cause}") from None
        if not isinstance(value, dict):
            raise InvalidRequestError("the body must be a JSON object")
        for name, limit in _MOST_ENTRIES.items():  # first, since validating them would hold up the event loop
            if isinstance(value.get(name), list | dict):
                check_count(name, len(value[name]), "entries", limit)
        try:
            body = cls.model_validate({name: field for name, field in value.items() if field is not None})
        except ValidationError as errors:
            error = errors.errors()[0]
            raise InvalidRequestError(f"{error['loc'][0]}: {error['msg']}", str(error["loc"][0])) from None
        for name, field in (body.model_extra or {}).items():
            if name not in _HARMLESS and field not in _NEUTRAL.get(name, ()):
                raise InvalidRequestError(f"'{name}' is not supported", name)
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

    def requests(self) -> list[GenerateRequest]:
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
        return [build_request(self.messages, options)]


class CompletionBody(GenerationBody):
    prompt: str | list[Any]
    logprobs: int | None = None
    echo: bool = False

    @property
    def only_echo(self) -> bool:
        """Whether it scores the prompt and wants no answer."""
        return self.echo and self.max_tokens == 0

    def prompts(self, most: int) -> list[Prompt]:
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

    def requests(self, most: int) -> list[GenerateRequest]:
        options = self._options()
        options["logprobs"], options["prompt_logprobs"] = self.logprobs, self.logprobs if self.echo else None
        if self.max_tokens is None or self.only_echo:
            options["max_tokens"] = 1 if self.only_echo else max(_COMPLETION_TOKENS, self.min_tokens or 0)
        common, requests = build_request("", options), [build_request(prompt, {}) for prompt in self.prompts(most)]
        check_count("the options, once for each prompt,", len(requests) * common.ByteSize(), "bytes", MAX_REQUEST_BYTES)
        for request in requests:
            request.MergeFrom(common)
        return requests


class TokenizeBody(Body, Conversation):
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool = True

    def request(self) -> GenerateRequest:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("set one of prompt and messages", "prompt")
        options: RequestOptions = {"tools": self.tools, "template_options": self.chat_template_kwargs}
        return build_request(self.messages or self.prompt or "", options)


class DetokenizeBody(Body):
    tokens: list[StrictInt] = Field(fail_fast=True)
