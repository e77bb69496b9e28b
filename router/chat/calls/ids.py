"""Giving calls the ids that a template demands, both in an answer and in the conversation before it."""

import hashlib
import re
import string
from collections import deque

from moesaic.router.chat.calls.syntax import CallIds
from moesaic.router.chat.format import AnswerStyle, TemplateMessage
from moesaic.router.chat.parser import usual_call_id

NINE_CHARACTERS = "[A-Za-z0-9]{9}"
_ALPHABET = string.ascii_letters + string.digits


def new_id(form: CallIds, style: AnswerStyle, name: str, index: int) -> str:
    """The id of a call in an answer. `index` counts the answer's calls."""
    return _fitted(form, usual_call_id(style.id_seed, index), name, style.earlier_calls + index)


def with_fitted_ids(form: CallIds, messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """The messages with an id of this form in each call, and that id in its result, which must be in call order."""
    fitted = []
    count = 0
    waiting: deque[str] = deque()
    for message in messages:
        changes: TemplateMessage = {}
        if calls := message.get("tool_calls"):
            changes["tool_calls"] = [
                call | {"id": _fitted(form, call["id"], call["function"]["name"], number)}
                for number, call in enumerate(calls, count)
            ]
            count += len(calls)
            waiting = deque(call["id"] for call in changes["tool_calls"])
        elif message["role"] == "tool" and waiting:
            changes["tool_call_id"] = waiting.popleft()
        elif message["role"] == "tool":  # it answers no call
            changes["tool_call_id"] = _fitted(form, message.get("tool_call_id", ""), message.get("name", ""), count)
        fitted.append(message | changes)
    return fitted


def _fitted(form: CallIds, given: str, name: str, number: int) -> str:
    """The id in the demanded form. It depends on no later message, so a growing conversation keeps its prefix."""
    if form is CallIds.NUMBERED:
        return f"functions.{name}:{number}"
    given = given or f"call_{number}"
    if form is CallIds.ANY or re.fullmatch(NINE_CHARACTERS, given):
        return given
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in hashlib.sha256(given.encode()).digest()[:9])
