"""Rendering a request's conversation as the text of a prompt."""

import datetime
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from moesaic.protos.contracts.settings import ChatSettings
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.protos.wording import excerpt
from moesaic.router.chat.conversation import template_inputs
from moesaic.router.chat.format import ChatFormat, TemplateMessage
from moesaic.router.text.special_tokens import secret_digits
from moesaic.router.text.template_date import fixed_date
from moesaic.router.text.tokenizer import Tokenizer

_PROBE = "probe-{}-of-a-message"


def render_chat(
    request: GenerateRequest,
    tokenizer: Tokenizer,
    chat_format: ChatFormat,
    settings: ChatSettings,
    now: datetime.datetime | None = None,
    as_parts: Callable[[TemplateMessage], TemplateMessage] = lambda message: message,
) -> str:
    """The prompt's text. Pass it to `Tokenizer.encode_chat`, since special tokens may be hidden in it.

    The template takes `now` for the time, unless the request or the config sets a date. Each message goes through
    `as_parts` just before the template sees it.
    """
    settings = replace(settings, date=settings.date or now)
    if not request.continue_final_message:
        starts_answer = request.add_generation_prompt or not request.HasField("add_generation_prompt")
        return _render(request, tokenizer, chat_format, settings, as_parts, starts_answer)
    mark = secret_digits()  # shows where the last message ends
    marked = GenerateRequest()
    marked.CopyFrom(request)
    marked.messages[-1].content += f"{mark} "
    text, found, rest = _render(marked, tokenizer, chat_format, settings, as_parts, starts_answer=False).partition(mark)
    if not found or mark in rest:
        raise InvalidRequestError(
            "the model's chat template does not show the last message exactly once, so it cannot be continued",
            "continue_final_message",
        )
    trims_messages = not rest.startswith(" ")
    return text.rstrip() if trims_messages and request.messages[-1].content.strip() else text


def _render(
    request: GenerateRequest,
    tokenizer: Tokenizer,
    chat_format: ChatFormat,
    settings: ChatSettings,
    as_parts: Callable[[TemplateMessage], TemplateMessage],
    starts_answer: bool,
) -> str:
    hide = tokenizer.special.hider() if settings.special_tokens == "text" else lambda value, kept: value
    try:
        messages, tools, options = template_inputs(request, chat_format, hide)
    except RecursionError:
        raise InvalidRequestError("the arguments of an earlier call are nested too deeply", "messages") from None
    date = fixed_date(tokenizer.template, options, settings.date)
    text = tokenizer.render(list(map(as_parts, messages)), tools, options, date, starts_answer)
    dropped = _dropped_roles(messages, tools, options, tokenizer)
    if "developer" in dropped:  # a template may name that role and still not show it
        messages = [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]
        text = tokenizer.render(list(map(as_parts, messages)), tools, options, date, starts_answer)
        dropped = _dropped_roles(messages, tools, options, tokenizer)
    if dropped:
        role = tokenizer.special.reveal(dropped[0])
        raise InvalidRequestError(
            f"the model's chat template would leave out a message with the role {excerpt(role)}", "messages"
        )
    return text


def _dropped_roles(messages: list[Any], tools: list[Any], options: dict[str, Any], tokenizer: Tokenizer) -> list[str]:
    """The roles of the messages that the template skips.

    Most templates skip a message whose role they do not expect at that position. To find such messages, the
    conversation is rendered again with a numbered probe as the content of each.
    """
    roles_at_risk = {
        str(index): message["role"]
        for index, message in enumerate(messages)
        if message["content"] and message["role"] not in ("user", "assistant")
    }
    if not roles_at_risk:
        return []
    probes = [m | {"content": _PROBE.format(index)} if m["content"] else m for index, m in enumerate(messages)]
    shown = set(re.findall(_PROBE.format("([0-9]+)"), tokenizer.render(probes, tools, options)))
    return [role for index, role in roles_at_risk.items() if index not in shown]
