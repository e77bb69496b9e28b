"""Kimi K2's format.

<|tool_calls_section_begin|>
<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>{...}<|tool_call_end|>
<|tool_calls_section_end|>
"""

from typing import ClassVar

from moesaic.router.chat.calls.described_format import DescribedFormat
from moesaic.router.chat.calls.syntax import NUMBER, CallIds, CallSyntax
from moesaic.router.chat.markers import END_THINK, THINK

_CALLS_BEGIN = "<|tool_calls_section_begin|>"
_CALLS_END = "<|tool_calls_section_end|>"
_CALL_BEGIN = "<|tool_call_begin|>"
_ARGUMENTS_BEGIN = "<|tool_call_argument_begin|>"
_CALL_END = "<|tool_call_end|>"


class KimiFormat(DescribedFormat):
    """A format in which a call's id contains its name."""

    signs = (_CALLS_BEGIN, _ARGUMENTS_BEGIN)
    marker_texts = (THINK, END_THINK, _CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _ARGUMENTS_BEGIN, _CALL_END)
    written_result: ClassVar = {"role": "system", "name": "tool", "content": "## Return of {tool_call_id}\n{content}"}
    syntax = CallSyntax(
        opener=_CALLS_BEGIN,
        before_calls=_CALLS_BEGIN,
        before_name=f"{_CALL_BEGIN}functions.",
        after_name=f":{NUMBER}{_ARGUMENTS_BEGIN}",
        call_end=_CALL_END,
        after_calls=_CALLS_END,
        ids=CallIds.NUMBERED,
    )
