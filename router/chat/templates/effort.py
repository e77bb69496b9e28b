"""Turning a request's `reasoning_effort` into the variables that a chat template has for it."""

from collections.abc import Mapping
from typing import Any

from moesaic.protos.errors import InvalidRequestError
from moesaic.router.chat.templates.probes import with_effort, words

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_PRINTED_LEVELS = ("low", "medium", "high")  # what a model knows whose template prints any level that it is given
_SWITCHES = ("enable_thinking", "thinking")


def with_reasoning_effort(options: Mapping[str, Any], effort: str, template: str) -> dict[str, Any]:
    """The client's template options, and the variables for the effort that those leave unset."""
    if not effort:
        return dict(options)
    if effort not in LEVELS:
        raise InvalidRequestError(f"reasoning_effort must be one of {', '.join(LEVELS)}", "reasoning_effort")
    names, _ = words(template)
    variables: dict[str, Any] = {}
    # The switches mean the same, so a client that has set one has decided on both.
    client_switch = next((options[name] for name in _SWITCHES if name in options), None)
    for name in names.intersection(_SWITCHES):
        variables[name] = effort != "none" if client_switch is None else client_switch
    if "reasoning_effort" in names:
        variables["reasoning_effort"] = _level(template, effort)
    return variables | dict(options)


def _level(template: str, effort: str) -> str:
    """The lowest level of the template's that is at least `effort`, or else its highest."""
    _, strings = words(template)
    levels = {level for level in LEVELS if level in strings and with_effort(template, level)}
    if "probe-level" in with_effort(template, "probe-level").lower() or not levels:
        levels.update(_PRINTED_LEVELS)
    elif with_effort(template, "low") not in {"", *(with_effort(template, level) for level in levels)}:
        # The template names only the levels above its usual one.
        lowest = min(map(LEVELS.index, levels))
        levels.update(level for level in _PRINTED_LEVELS if LEVELS.index(level) < lowest)
    known = [level for level in LEVELS if level in levels]
    return next((level for level in known if LEVELS.index(level) >= LEVELS.index(effort)), known[-1])
