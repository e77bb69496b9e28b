"""A request's conversation as the text of a prompt."""

import re
from typing import Any

from moesaic.protos.contracts.request_defaults import ChatSettings
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.router.chat.conversation import template_inputs
from moesaic.router.text.template_date import requested_date, shows_date
from moesaic.router.text.tokenizer import Tokenizer

_PROBE = "probe-{}-of-a-message"


def render_chat(request: GenerateRequest, tokenizer: Tokenizer, settings: ChatSettings) -> str:
    """For `Tokenizer.encode_chat`, since the special tokens that the client spelt may be hidden in it."""
    hide = tokenizer.special.hider() if settings.special_tokens == "text" else lambda value, kept: value
    try:
        messages, tools, options = template_inputs(request, tokenizer.chat, hide)
    except RecursionError:
        raise InvalidRequestError("the arguments of an earlier call are nested too deeply", "messages") from None
    date = (requested_date(options) or settings.date) if shows_date(tokenizer.chat.template) else None
    text = tokenizer.render(messages, tools, options, date)
    dropped = _dropped_roles(messages, tools, options, tokenizer)
    if "developer" in dropped:  # a template may name that role and still not show it
        messages = [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]
        text = tokenizer.render(messages, tools, options, date)
        dropped = _dropped_roles(messages, tools, options, tokenizer)
    if dropped:
        role = tokenizer.special.reveal(dropped[0])
        raise InvalidRequestError(
            f"the model's chat template would leave out a message with the role {role!r:.80}", "messages"
        )
    return text


def _dropped_roles(messages: list[Any], tools: list[Any], options: dict[str, Any], tokenizer: Tokenizer) -> list[str]:
    """The roles of the messages that the template skips, as most do if they do not expect a role at its place. To find
    them, the conversation is rendered again with a numbered probe as each message's content.
    """
    doubtful = {
        str(place): message["role"]
        for place, message in enumerate(messages)
        if message["content"] and message["role"] not in ("user", "assistant")
    }
    if not doubtful:
        return []
    probes = [m | {"content": _PROBE.format(place)} if m["content"] else m for place, m in enumerate(messages)]
    shown = set(re.findall(_PROBE.format("([0-9]+)"), tokenizer.render(probes, tools, options)))
    return [role for place, role in doubtful.items() if place not in shown]
