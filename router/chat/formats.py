"""How models mark their thoughts and their tool calls."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

TOOL_NAME = r"[\w.:/-]{1,128}"
THINK, END_THINK = "<think>", "</think>"
START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL = _HARMONY = tuple(
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call")
)


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as: an opener, `before`, a call, then `between` and a call for each further one, then `after`.

    A call is {"name": ..., "arguments": ...}. The three are lists of pieces, each a marker or plain text.
    """

    openers: tuple[str, ...]  # the first is the proper one, and the template mentions it
    before: tuple[str, ...]
    between: tuple[str, ...]
    after: tuple[str, ...]
    may_omit_opener: bool = False  # at the start of an answer

    def write(self, calls: Sequence[str]) -> str:
        return "".join([self.openers[0], *self.before, "".join(self.between).join(calls), *self.after])


def unmarked_call(names: Iterable[str]) -> str:
    """A regular expression, for Python and llguidance alike, for the start of calls that have no opener."""
    name = "|".join(re.escape(name).replace("/", r"\/") for name in names)
    pieces = ["", r"\[?", r"\{", '"name"', ":", f'"({name})"', ",", '"arguments"', ":"]
    return r"[ \t\r\n]*".join(pieces)


# Granite 3.1 often spells its opener as Hermes does, and leaves it out once a conversation has had a call.
# Then it may leave out the list's brackets too.
GRANITE = ToolFormat(("<|tool_call|>", "<tool_call>"), ("[",), (", ",), ("]",), may_omit_opener=True)
HERMES = ToolFormat(
    ("<tool_call>",), ("\n",), ("\n", "</tool_call>", "\n", "<tool_call>", "\n"), ("\n", "</tool_call>")
)
MARKERS = (THINK, END_THINK, "<|tool_call|>", "<tool_call>", "</tool_call>")
_OTHER_ARGUMENTS = ("<arg_key>", "<function=")  # GLM and Qwen3-Coder put no JSON behind Hermes' opener


class ChatFormat:
    """What one model's template and vocabulary say about its answers.

    A marker that has a token of its own counts only as that token. In the detokenized text it stands as a lone
    surrogate, its "sign", which no other token can spell.
    """

    def __init__(self, template: str, added_token_id: Callable[[str], int | None]) -> None:
        self.template = template
        self.is_harmony = CHANNEL in template and None not in map(added_token_id, _HARMONY)
        styles = () if self.is_harmony or any(other in template for other in _OTHER_ARGUMENTS) else (GRANITE, HERMES)
        self.tools = next((style for style in styles if style.openers[0] in template), None)
        self.markers = markers = _HARMONY if self.is_harmony else MARKERS
        self.token_ids = {marker: token for marker in markers if (token := added_token_id(marker)) is not None}
        self.thinks = THINK in template or END_THINK in template
        self._signs = {marker: chr(0xD800 + index) for index, marker in enumerate(self.token_ids)}
        self.signs_by_token = {self.token_ids[marker]: sign for marker, sign in self._signs.items()}
        self.spelling = {ord(sign): marker for marker, sign in self._signs.items()}  # for str.translate

    def in_text(self, marker: str) -> str:
        return self._signs.get(marker, marker)
