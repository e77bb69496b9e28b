"""Placing system and developer messages so that a chat template shows each of them where it stands.

Many templates drop one that is not first, refuse it, or move it to the top, which changes the whole prompt's prefix.
"""

import itertools
from typing import Any, TypeAlias

from moesaic.router.chat.templates.probes import needs_turns, needs_user_last, shows_in_place

INSTRUCTION_ROLES = ("system", "developer")
_HOST_ROLES = ("user", "tool")

_Message: TypeAlias = dict[str, Any]


def with_instructions_in_place(messages: list[_Message], template: str) -> list[_Message]:
    """The messages, in which each instruction that the template would misplace has joined a message beside it.

    It joins the message before it if it can. A user's message of its own would begin a new turn, for which templates
    drop the earlier thoughts, and it would break the alternation of roles that some demand.
    """
    runs = [list(run) for _, run in itertools.groupby(_with_shown_roles(messages, template), _is_misplaced)]
    placed: list[_Message] = []
    for run, next_run in itertools.pairwise([*runs, []]):
        if not _is_misplaced(run[0]):
            placed += run
            continue
        texts = [message["content"] for message in run]
        note = "\n\n".join(f"<system>\n{text}\n</system>" for text in texts)
        if len(placed) == 1 and placed[0]["role"] in INSTRUCTION_ROLES:
            placed[0] = _joined(placed[0], placed[0]["content"], *texts)
        elif placed[-1]["role"] in _HOST_ROLES:
            placed[-1] = _joined(placed[-1], placed[-1]["content"], note)
        elif next_run and next_run[0]["role"] in _HOST_ROLES:
            next_run[0] = _joined(next_run[0], note, next_run[0]["content"])
        else:
            placed.append({"role": "user", "content": note})
    return _with_first_shown(_in_turns(placed) if needs_turns(template) else placed, template)


def _in_turns(messages: list[_Message]) -> list[_Message]:
    """Join each run of user messages into one. Agents send such runs, and some templates refuse them."""
    joined: list[_Message] = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        run = list(group)
        joined += [_joined(run[0], *(message["content"] for message in run))] if role == "user" else run
    return joined


def _with_shown_roles(messages: list[_Message], template: str) -> list[_Message]:
    """Each later instruction gets a role that the template shows in place, or None if there is no such role."""
    shown = messages[:1]
    for message in messages[1:]:
        role = message["role"]
        if role in INSTRUCTION_ROLES:
            role = next((one for one in (role, "system") if shows_in_place(template, one)), None)
        shown.append(message | {"role": role})
    return shown


def _is_misplaced(message: _Message) -> bool:
    return message["role"] is None


def _with_first_shown(messages: list[_Message], template: str) -> list[_Message]:
    """Mistral's templates put the first instruction into the last user's message, but only if nothing follows that."""
    if len(messages) < 3 or messages[0]["role"] != "system" or messages[-1]["role"] == "user":
        return messages
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not users or not needs_user_last(template):
        return messages
    last = users[-1]
    joined = _joined(messages[last], messages[0]["content"], messages[last]["content"])
    return [*messages[1:last], joined, *messages[last + 1 :]]


def _joined(message: _Message, *texts: str) -> _Message:
    return message | {"content": "\n\n".join(texts)}
