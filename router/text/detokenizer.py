"""Turning an answer's tokens into text, one at a time."""

import codecs
from collections.abc import Mapping, Sequence

from moesaic.router.text.stop_strings import StopMatcher
from moesaic.router.text.tokenizer import Tokenizer

_MAX_CHARACTER_BYTES = 4


class Detokenizer:
    """Decodes one answer. It holds back a character until it is whole, and text that may begin a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        placeholders: Mapping[int, str],
        keeps_stop: bool = False,
        spells_special: bool = False,
    ) -> None:
        """`placeholders` gives, by token id, a text to write in place of that token."""
        self._placeholders = placeholders
        self._token_bytes = tokenizer.token_label if spells_special else tokenizer.token_bytes
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._matcher = StopMatcher(stops, keeps_stop)
        # A prompt of ids can end inside a character, which the answer then completes.
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, prompt[-_MAX_CHARACTER_BYTES:])))

    @property
    def stopped(self) -> bool:
        return self._matcher.stopped

    @property
    def stop_found(self) -> str:
        return self._matcher.found

    def push(self, token_id: int, may_stop: bool = True) -> str:
        text = self._placeholders.get(token_id) or self._utf8.decode(self._token_bytes(token_id))
        return self._matcher.push(text) if may_stop else self._matcher.flush() + text

    def flush(self) -> str:
        return self._matcher.push(self._utf8.decode(b"", final=True)) + self._matcher.flush()
