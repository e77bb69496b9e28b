"""MiniMax-M2's format.

<minimax:tool_call>
<invoke name="NAME">
<parameter name="KEY">VALUE</parameter>
</invoke>
</minimax:tool_call>
"""

from moesaic.router.chat.calls.described_format import DescribedFormat
from moesaic.router.chat.calls.syntax import CallSyntax, TaggedArguments
from moesaic.router.chat.markers import END_THINK, THINK

_CALLS_BEGIN = "<minimax:tool_call>"
_CALLS_END = "</minimax:tool_call>"


class MiniMaxFormat(DescribedFormat):
    """A format in which all calls are one block of XML."""

    signs = (_CALLS_BEGIN, "<invoke name=")
    marker_texts = (THINK, END_THINK, _CALLS_BEGIN, _CALLS_END)
    syntax = CallSyntax(
        opener=_CALLS_BEGIN,
        before_calls=f"{_CALLS_BEGIN}\n",
        before_name='<invoke name="',
        after_name='">\n',
        arguments=TaggedArguments(before_key='<parameter name="', after_key='">', after_value="</parameter>\n"),
        call_end="</invoke>",
        between_calls="\n",
        after_calls=f"\n{_CALLS_END}",
    )
