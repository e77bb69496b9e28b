"""Mistral's formats, from the oldest to the newest.

[TOOL_CALLS][{"name": "NAME", "arguments": {...}, "id": "ID"}, ...]
[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]{...}
[TOOL_CALLS]NAME[ARGS]{...}
"""

import dataclasses
from typing import ClassVar

from moesaic.router.chat.calls.described_format import DescribedFormat
from moesaic.router.chat.calls.syntax import ID, CallIds, CallSyntax

_CALLS = "[TOOL_CALLS]"
_CALL_ID = "[CALL_ID]"
_ARGUMENTS = "[ARGS]"


class MistralListFormat(DescribedFormat):
    """The format of Mixtral-8x22B and Mistral Nemo, in which the calls are one JSON list."""

    signs: ClassVar[tuple[str, ...]] = (_CALLS,)
    thought_tags = ("[THINK]", "[/THINK]")
    marker_texts = (*thought_tags, _CALLS, _CALL_ID, _ARGUMENTS)
    syntax = CallSyntax(
        opener=_CALLS,
        before_calls=f"{_CALLS}[",
        before_name='{"name": "',
        after_name='", "arguments": ',
        call_end="}",
        other_call_end=f', "id": "{ID}"}}',
        between_calls=", ",
        after_calls="]",
        ids=CallIds.NINE_CHARACTERS,
    )


class MistralFormat(MistralListFormat):
    """A format in which each call has a marker of its own."""

    signs: ClassVar[tuple[str, ...]] = (_CALLS, _ARGUMENTS)
    syntax = CallSyntax(opener=_CALLS, before_name=_CALLS, after_name=_ARGUMENTS, ids=CallIds.NINE_CHARACTERS)


class MistralIdFormat(MistralFormat):
    """The same, with an id before the arguments."""

    signs = (_CALLS, _CALL_ID, _ARGUMENTS)
    syntax = dataclasses.replace(MistralFormat.syntax, after_name=f"{_CALL_ID}{ID}{_ARGUMENTS}")
