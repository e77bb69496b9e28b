"""Where each token begins in a completion's text, counted in characters."""

import bisect
from collections.abc import Iterable

from moesaic.router.text.tokenizer import Tokenizer


class TextOffsets:
    """Computes the `text_offset` array of one choice, as its tokens arrive."""

    def __init__(self, tokenizer: Tokenizer, echo: bytes, echo_characters: int, spells_special: bool = False) -> None:
        """`echo` is the prompt, if the text begins with it."""
        self._tokenizer = tokenizer
        self._text_of_token = tokenizer.token_label if spells_special else tokenizer.token_bytes
        self._echo = echo
        self._echo_bytes_passed = 0
        self._echo_characters_passed = 0
        self._next = echo_characters  # where the next token of the answer begins
        self._text_characters = echo_characters
        self._offsets: list[int] = []

    def add_prompt(self, token_ids: Iterable[int]) -> None:
        for token_id in token_ids:
            self._offsets.append(self._echo_characters_passed)
            start = self._echo_bytes_passed
            passed = self._echo[start : start + self._bytes_in_echo(token_id)]
            self._echo_bytes_passed += len(passed)
            self._echo_characters_passed += _characters(passed)

    def add_answer(self, token_ids: Iterable[int], text: str) -> None:
        """The text can lag behind the tokens."""
        self._text_characters += len(text)
        for token_id in token_ids:
            self._offsets.append(self._next)
            self._next += _characters(self._text_of_token(token_id))

    def take(self, is_last: bool) -> list[int]:
        """The offsets that have not been taken yet. The tokens of a stop string begin where the text ends.

        So an offset beyond the text so far is not certain, and is kept for later.
        """
        count = len(self._offsets) if is_last else bisect.bisect_right(self._offsets, self._text_characters)
        taken = [min(offset, self._text_characters) for offset in self._offsets[:count]]
        del self._offsets[:count]
        return taken

    def _bytes_in_echo(self, token_id: int) -> int:
        label = self._tokenizer.token_label(token_id)
        for spelling in (label, label.removeprefix(b" ")):  # SentencePiece puts a space before a text
            if self._echo.startswith(spelling, self._echo_bytes_passed):
                return len(spelling)
        return len(self._tokenizer.token_bytes(token_id))  # nothing for a special token that the tokenizer added


def _characters(text: bytes) -> int:
    """How many characters begin in these bytes of UTF-8."""
    return sum(1 for byte in text if byte & 0xC0 != 0x80)
