"""Gemma 4's format.

<|channel>thought
THOUGHTS
<channel|><|tool_call>call:NAME{KEY:<|"|>STRING<|"|>,KEY:[1,true]}<tool_call|><|tool_response>
"""

from moesaic.router.chat.calls.described_format import DescribedFormat
from moesaic.router.chat.calls.syntax import BareKeyArguments, CallSyntax

_CALL_BEGIN = "<|tool_call>"
_CALL_END = "<tool_call|>"
_QUOTE = '<|"|>'


class GemmaFormat(DescribedFormat):
    """A format in which arguments are like JSON, with a token in place of the quotation mark."""

    signs = (_CALL_BEGIN, _QUOTE)
    needed_tokens = (_QUOTE,)
    thought_tags = ("<|channel>thought", "<channel|>")
    marker_texts = ("<|channel>", "<channel|>", _CALL_BEGIN, _CALL_END, _QUOTE)
    result_marker = "<|tool_response>"
    shows_text_before_calls = False  # it would follow the results, and end the model's turn
    syntax = CallSyntax(
        opener=_CALL_BEGIN, before_name=f"{_CALL_BEGIN}call:", arguments=BareKeyArguments(_QUOTE), call_end=_CALL_END
    )
