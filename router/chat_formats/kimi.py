"""Kimi K2's format.

<|tool_calls_section_begin|>
<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>{...}<|tool_call_end|>
<|tool_calls_section_end|>
"""

import json
from collections.abc import Sequence
from typing import Any, ClassVar

from moesaic.router.chat.calls.described_format import DescribedFormat
from moesaic.router.chat.calls.syntax import NUMBER, CallIds, CallSyntax
from moesaic.router.chat.markers import END_THINK, THINK
from moesaic.router.chat.templates.typescript_tools import as_typescript

_CALLS_BEGIN = "<|tool_calls_section_begin|>"
_CALLS_END = "<|tool_calls_section_end|>"
_CALL_BEGIN = "<|tool_call_begin|>"
_ARGUMENTS_BEGIN = "<|tool_call_argument_begin|>"
_CALL_END = "<|tool_call_end|>"
_TYPESCRIPT_VARIABLE = "tools_ts_str"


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

    # The tokenizer class that comes with K2.5 does these two things before it runs the template.

    def adapt_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        with_sorted_keys: dict[str, Any] = json.loads(json.dumps(tool, sort_keys=True))
        return with_sorted_keys if _TYPESCRIPT_VARIABLE in self.template else tool

    def tool_variables(self, tools: Sequence[dict[str, Any]]) -> dict[str, str]:
        text = as_typescript(tools) if tools and _TYPESCRIPT_VARIABLE in self.template else None
        return {_TYPESCRIPT_VARIABLE: text} if text else {}
