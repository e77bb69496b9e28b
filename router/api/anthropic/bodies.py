"""The bodies of Anthropic's routes, and the requests that they stand for."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.router.api.anthropic.conversation import Conversation
from moesaic.router.api.anthropic.tools import tool_options
from moesaic.router.api.openai.body_parsing import Body
from moesaic.router.messages.build_request import RequestOptions, build_request
from moesaic.router.messages.checked import CheckedRequests, checked_for_generating, checked_for_tokenizing
from moesaic.router.messages.served_models import ServedModel
from moesaic.router.messages.validation import MAX_STOPS

_USUAL_EFFORT = "medium"  # some templates think only if they are given an effort


@dataclass(frozen=True)
class MessageFormat:
    """What a request's body says about the form of its reply."""

    stream: bool
    hides_thoughts: bool


class IgnoredFields(BaseModel):
    """The fields that concern only Anthropic's own service: its cache, its hosted tools and its data centres."""

    cache_control: Any = None
    container: Any = None
    context_management: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    mcp_servers: Any = None
    metadata: Any = None
    service_tier: Any = None
    speed: Any = None


class MessageFields(IgnoredFields):
    """The fields of both routes, so that the body of a request can be counted as it is."""

    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    system: str | list[Any] = ""
    tools: list[dict[str, Any]] = []
    tool_choice: dict[str, Any] = {"type": "auto"}
    thinking: dict[str, Any] = {}
    output_config: dict[str, Any] = {}
    output_format: dict[str, Any] | None = None  # the earlier name of output_config.format
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    stop_sequences: list[str] = Field([], max_length=MAX_STOPS, fail_fast=True)
    stream: bool = False
    # These are not Anthropic's. They mean the same as in /v1/chat/completions.
    seed: int | None = None
    priority: int | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def _request(self) -> GenerateRequest:
        if unknown := [
            name for name, value in self.output_config.items() if value and name not in ("effort", "format")
        ]:
            raise InvalidRequestError(f"'output_config.{unknown[0]:.200}' is not supported", "output_config")
        conversation = Conversation(self.system, self.messages)
        options: RequestOptions = {
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "stop": self.stop_sequences,
            "seed": self.seed,
            "priority": self.priority,
            "cache_salt": self.cache_salt,
            "template_options": self.chat_template_kwargs,
            "json_schema": self._schema(),
            "continue_final_message": conversation.has_prefill,
        }
        options |= tool_options(self.tools, self.tool_choice, conversation.removed_tools)
        options |= self._thinking_options()
        return build_request(conversation.messages, options)

    def _thinking_options(self) -> RequestOptions:
        effort = self.output_config.get("effort")
        match self.thinking:
            case {"type": "disabled"}:
                return {"reasoning_effort": "none"}
            case {"type": "enabled", "budget_tokens": int(budget)}:
                return {"reasoning_effort": effort or _USUAL_EFFORT, "thinking_token_budget": budget}
            case {"type": "enabled" | "adaptive" | "between_tools"} if self.thinking.get("budget_tokens") is None:
                return {"reasoning_effort": effort or _USUAL_EFFORT}
            case unset if not unset:
                return {"reasoning_effort": effort}
        raise InvalidRequestError(
            "thinking must be of type disabled, adaptive, or enabled with a whole number as budget_tokens", "thinking"
        )

    def _schema(self) -> dict[str, Any] | None:
        match self.output_config.get("format") or self.output_format:
            case None:
                return None
            case {"type": "json_schema", "schema": dict(schema)}:
                return schema
        raise InvalidRequestError("output_config.format must be of type json_schema, with a schema", "output_config")


class MessagesBody(Body[tuple[CheckedRequests, MessageFormat]], MessageFields):
    """The body of /v1/messages."""

    def checked(self, model: ServedModel) -> tuple[CheckedRequests, MessageFormat]:
        reply_format = MessageFormat(self.stream, hides_thoughts=self.thinking.get("display") == "omitted")
        return checked_for_generating([self._request()], model), reply_format


class CountTokensBody(Body[bytes], MessageFields):
    """The body of /v1/messages/count_tokens."""

    def checked(self, model: ServedModel) -> bytes:
        return checked_for_tokenizing(self._request())
