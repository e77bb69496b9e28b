"""GLM's format. GLM-4.5 and GLM-4.6 break the line after the name, each key and each value.

<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
"""

import dataclasses
from typing import ClassVar

from moesaic.router.chat.calls.described_format import DescribedFormat
from moesaic.router.chat.calls.syntax import CallSyntax, TaggedArguments
from moesaic.router.chat.markers import COMMON_MARKERS


class GlmFormat(DescribedFormat):
    """A format in which keys and values stand between markers."""

    signs: ClassVar[tuple[str, ...]] = ("<tool_call>", "</arg_key><arg_value>")
    marker_texts = (*COMMON_MARKERS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    result_marker = "<|observation|>"
    syntax = CallSyntax(
        opener="<tool_call>",
        before_name="<tool_call>",
        arguments=TaggedArguments(
            before_key="<arg_key>", after_key="</arg_key><arg_value>", after_value="</arg_value>"
        ),
        call_end="</tool_call>",
    )


class GlmLinesFormat(GlmFormat):
    """GLM's format with line breaks."""

    signs = ("<tool_call>", "<arg_key>", "<arg_value>")
    syntax = dataclasses.replace(
        GlmFormat.syntax,
        after_name="\n",
        arguments=TaggedArguments(
            before_key="<arg_key>", after_key="</arg_key>\n<arg_value>", after_value="</arg_value>\n"
        ),
        between_calls="\n",
    )
