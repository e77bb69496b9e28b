"""Markers are the strings, such as `<think>`, with which a model sets its thoughts and tool calls apart from text."""

import re
from collections.abc import Mapping, Sequence

THINK = "<think>"
END_THINK = "</think>"
COMMON_MARKERS = (THINK, END_THINK, "<|tool_call|>", "<tool_call>", "</tool_call>")

_FIRST_PLACEHOLDER = 0xD800


class Markers:
    """A chat format's markers in one model's vocabulary.

    A marker that has a token of its own counts only as that token. In detokenized text that token appears as a
    placeholder: a lone surrogate character, which no other token can produce.
    """

    def __init__(self, texts: Sequence[str], added_ids: Mapping[str, int]) -> None:
        self.token_ids = {marker: added_ids[marker] for marker in texts if marker in added_ids}
        self._placeholders = {marker: chr(_FIRST_PLACEHOLDER + index) for index, marker in enumerate(self.token_ids)}
        self.placeholders_by_token = {self.token_ids[marker]: char for marker, char in self._placeholders.items()}
        self._spellings = {ord(char): marker for marker, char in self._placeholders.items()}
        self._token = re.compile(f"({'|'.join(map(re.escape, self.token_ids)) or '(?!)'})")

    def split(self, markup: str) -> list[str]:
        """The pieces of a format's own markup. Each is a marker that has a token, or the text between two such."""
        return list(filter(None, self._token.split(markup)))

    def in_text(self, markup: str) -> str:
        """How a marker, or markup with several, appears in detokenized text."""
        return self._placeholders.get(markup) or self._token.sub(lambda match: self._placeholders[match[0]], markup)

    def spell_out(self, text: str) -> str:
        """`text` with each placeholder replaced by its marker."""
        return text.translate(self._spellings)
