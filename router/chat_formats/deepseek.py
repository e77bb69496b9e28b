"""DeepSeek's formats: JSON between markers up to V3.1, and the XML that it calls DSML from V3.2 on."""

import dataclasses
from typing import ClassVar

from moesaic.router.chat.calls.described_format import DescribedFormat
from moesaic.router.chat.calls.syntax import CallSyntax, TaggedArguments
from moesaic.router.chat.markers import END_THINK, THINK

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR = (
    f"<{_BAR}tool {words}{_BAR}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_DSML = f"{_BAR}DSML{_BAR}"


class DeepSeekV31Format(DescribedFormat):
    """A format in which a call is a name and a JSON object, between markers."""

    signs: ClassVar[tuple[str, ...]] = (_CALLS_BEGIN, _SEPARATOR)
    marker_texts = (THINK, END_THINK, _CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR)
    syntax = CallSyntax(
        opener=_CALLS_BEGIN,
        before_calls=_CALLS_BEGIN,
        before_name=_CALL_BEGIN,
        after_name=_SEPARATOR,
        call_end=_CALL_END,
        after_calls=_CALLS_END,
    )


class DeepSeekV3Format(DeepSeekV31Format):
    """The format of V3 and R1, whose JSON stands in a block of code."""

    signs = (*DeepSeekV31Format.signs, "```json")
    syntax = dataclasses.replace(
        DeepSeekV31Format.syntax,
        before_name=f"{_CALL_BEGIN}function{_SEPARATOR}",
        after_name="\n```json\n",
        call_end=f"\n```{_CALL_END}",
        between_calls="\n",
    )


def _dsml(block: str) -> CallSyntax:
    return CallSyntax(
        opener=f"<{_DSML}{block}>",
        before_calls=f"<{_DSML}{block}>\n",
        before_name=f'<{_DSML}invoke name="',
        after_name='">\n',
        arguments=TaggedArguments(
            before_key=f'<{_DSML}parameter name="',
            after_key='" string="false">',
            after_key_of_string='" string="true">',
            after_value=f"</{_DSML}parameter>\n",
            no_arguments="\n",
        ),
        call_end=f"</{_DSML}invoke>",
        between_calls="\n",
        after_calls=f"\n</{_DSML}{block}>",
    )


class DsmlV4Format(DescribedFormat):
    """A format in which every tag has a token in it, and each value says whether it is a string."""

    signs: ClassVar[tuple[str, ...]] = (_DSML, "tool_calls>")
    marker_texts = (THINK, END_THINK, _DSML)
    syntax = _dsml("tool_calls")


class DsmlV32Format(DsmlV4Format):
    """DSML as V3.2 writes it, with another name for the block of calls."""

    signs = (_DSML, "function_calls>")
    syntax = _dsml("function_calls")
