"""The bodies of the OpenAI routes, and the requests that they stand for."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

from pydantic import BaseModel, Field, StrictInt

from moesaic.protos.errors import InvalidRequestError
from moesaic.router.api.openai.body_parsing import Body
from moesaic.router.messages.build_request import Prompt, RequestOptions, build_request
from moesaic.router.messages.checked import (
    CheckedRequests,
    checked_for_detokenizing,
    checked_for_generating,
    checked_for_tokenizing,
)
from moesaic.router.messages.served_models import ServedModel
from moesaic.router.messages.validation import check_options_size

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_STRUCTURE_FIELDS = ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")


class StreamOptions(BaseModel):
    """The `stream_options` field."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


@dataclass(frozen=True)
class ReplyFormat:
    """What a request's body says about the form of its reply. The router's core does not need to know it."""

    stream: bool
    stream_options: StreamOptions
    logprobs: bool
    answers_per_prompt: int
    echo: bool = False
    only_echo: bool = False  # it scores the prompt and wants no answer
    scores_per_prompt_token: int = 0  # in the `logprobs` of an echo
    prompt_logprobs: int | None = None  # the alternatives in the field of that name, if it is asked for
    token_ids: bool = False
    routed_experts: bool = False
    spells_special_tokens: bool = False

    @property
    def has_token_report(self) -> bool:
        return self.token_ids or self.routed_experts or self.prompt_logprobs is not None


class SamplingFields(BaseModel):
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
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    bad_words: str | list[str] | None = None
    allowed_token_ids: list[int] | None = None
    thinking_token_budget: int | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None


class ReportFields(BaseModel):
    """The fields that ask for more in the reply. They too are the same in gRPC."""

    prompt_logprobs: int | None = None
    return_token_ids: bool | None = None
    return_routed_experts: bool | None = None


class GenerationBody(Body[tuple[CheckedRequests, ReplyFormat]], SamplingFields, ReportFields):
    """What the bodies of both generating routes have."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: dict[str, Any] = {"type": "text"}
    structured_outputs: dict[str, Any] = {}
    # vLLM's older spellings of that field.
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    def _format(self, logprobs: bool, **echo_fields: Any) -> ReplyFormat:
        return ReplyFormat(
            self.stream,
            self.stream_options,
            logprobs,
            self.n or 1,
            prompt_logprobs=self.prompt_logprobs,
            token_ids=bool(self.return_token_ids),
            routed_experts=bool(self.return_routed_experts),
            spells_special_tokens=self.skip_special_tokens is False,
            **echo_fields,
        )

    def _options(self) -> RequestOptions:
        fields = {name: getattr(self, name) for name in (*SamplingFields.model_fields, *ReportFields.model_fields)}
        options: Any = {name: value for name, value in fields.items() if value is not None}
        if self.top_k == -1:  # with which vLLM means no limit
            options["top_k"] = 0
        if not self.stop:
            options.pop("stop", None)
        structure = {name: getattr(self, name) for name in _STRUCTURE_FIELDS}
        return cast(RequestOptions, options | structure | {"json_schema": self._schema()})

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


class TemplateFields(BaseModel):
    """The fields that go to the chat template along with the messages."""

    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def _template_options(self) -> RequestOptions:
        return {
            "tools": self.tools,
            "template_options": self.chat_template_kwargs,
            "reasoning_effort": self.reasoning_effort,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }


class ChatBody(GenerationBody, TemplateFields):
    """The body of /v1/chat/completions."""

    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["auto", "required", "none"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None

    def checked(self, model: ServedModel) -> tuple[CheckedRequests, ReplyFormat]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        options = self._options() | self._template_options()
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        options["tool_choice"] = self.tool_choice
        options["parallel_tool_calls"] = self.parallel_tool_calls
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        return checked_for_generating([build_request(self.messages, options)], model), self._format(self.logprobs)


class CompletionBody(GenerationBody):
    """The body of /v1/completions."""

    prompt: str | list[Any]
    logprobs: int | None = None
    echo: bool = False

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

    def checked(self, model: ServedModel) -> tuple[CheckedRequests, ReplyFormat]:
        only_echo = self.echo and self.max_tokens == 0
        options = self._options()
        options["logprobs"] = self.logprobs
        if self.echo and self.logprobs is not None and (self.prompt_logprobs or 0) >= 0:
            options["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)  # enough for both fields
        if only_echo:
            options["max_tokens"] = 1
        elif self.max_tokens is None and not model.has_default_max_tokens:
            options["max_tokens"] = max(_COMPLETION_TOKENS, self.min_tokens or 0)
        common = build_request("", options)
        requests = [build_request(prompt, {}) for prompt in self._prompts(model.max_prompts)]
        if len(requests) > 1:
            check_options_size(len(requests) * common.ByteSize())
        for request in requests:
            request.MergeFrom(common)
        scores = self.logprobs + 1 if self.echo and self.logprobs is not None else 0
        echo_fields = {"echo": self.echo, "only_echo": only_echo, "scores_per_prompt_token": scores}
        return checked_for_generating(requests, model), self._format(self.logprobs is not None, **echo_fields)


class TokenizeBody(Body[bytes], TemplateFields):
    """The body of /tokenize."""

    is_split = False

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None

    def checked(self, model: ServedModel) -> bytes:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("set one of prompt and messages", "prompt")
        options = self._template_options()
        options["add_special_tokens"] = self.add_special_tokens
        options["truncate_prompt_tokens"] = self.truncate_prompt_tokens
        request = build_request(self.messages or self.prompt or "", options)
        return checked_for_tokenizing(request)


class DetokenizeBody(Body[Sequence[int]]):
    """The body of /detokenize."""

    is_split = False

    tokens: list[StrictInt] = Field(fail_fast=True)

    def checked(self, model: ServedModel) -> Sequence[int]:
        return checked_for_detokenizing(self.tokens, model)
