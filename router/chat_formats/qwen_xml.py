"""The XML format of Qwen3-Coder, Qwen3.5 and Nemotron.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

from moesaic.router.chat.calls.described_format import DescribedFormat
from moesaic.router.chat.calls.syntax import CallSyntax, TaggedArguments


class QwenXmlFormat(DescribedFormat):
    """A format in which each value has lines of its own."""

    signs = ("<tool_call>", "<function=", "<parameter=")
    syntax = CallSyntax(
        opener="<tool_call>",
        before_name="<tool_call>\n<function=",
        after_name=">\n",
        arguments=TaggedArguments(before_key="<parameter=", after_key=">", padding="\n", after_value="</parameter>\n"),
        call_end="</function>\n</tool_call>",
        between_calls="\n",
    )
