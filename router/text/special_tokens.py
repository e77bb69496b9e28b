"""Keeping the spelling of a special token as text, where a client wrote it.

Before the chat template runs, the first character of each such spelling is hidden behind a code. So every spelling in
the rendered prompt is the template's own. Those become aliases, the hidden characters come back, and the prompt goes to
a second tokenizer that knows the special tokens only by their aliases.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Callable, Collection, Iterable
from typing import Any

import tokenizers

from moesaic.protos.errors import InvalidRequestError

MAX_SPELLINGS = 1 << 16  # in one request

Hide = Callable[[Any, Collection[str]], Any]
_MARKER_STARTS = "<", "[", "\N{FULLWIDTH VERTICAL LINE}"  # the last begins a marker of DeepSeek's tool calls


def secret_digits() -> str:
    """A code to mark a place in a prompt. Digits pass through a template's filters, and no client can guess these."""
    return str(10**18 + secrets.randbelow(9 * 10**18))


class SpecialTokens:
    """A tokenizer's special tokens, and the means to hide their spellings from it.

    They are the tokens that the tokenizer calls special, and the added tokens in brackets that the template writes. The
    latter are needed because DeepSeek's tokenizer does not call the tokens that begin a turn special.
    """

    def __init__(self, backend: tokenizers.Tokenizer, template: str) -> None:
        self._backend = backend
        self.ids = {
            token.content: token_id
            for token_id, token in backend.get_added_tokens_decoder().items()
            if token.special or (token.content.startswith(_MARKER_STARTS) and token.content in template)
        }
        self._hiding_code = secret_digits()  # no result shows either code
        self._alias_code = secret_digits()
        self._spelling = re.compile(any_word(self.ids))
        self._first_character = re.compile(f"(?=({self._spelling.pattern})).", re.DOTALL)
        self._hidden = re.compile(f"{self._hiding_code}([0-9]{{7}})")

    def hider(self) -> Hide:
        """A function for one request. It hides the spellings in a JSON value, except those that it is told to keep."""
        counter = itertools.count(1)

        def code(match: re.Match[str], kept: Collection[str]) -> str:
            if next(counter) > MAX_SPELLINGS:
                raise InvalidRequestError(f"the messages spell more than {MAX_SPELLINGS:,} special tokens", "messages")
            return match[0] if match[1] in kept else f"{self._hiding_code}{ord(match[0]):07}"

        def hide(value: Any, kept: Collection[str]) -> Any:
            if isinstance(value, str) and self._spelling.search(value):
                return self._first_character.sub(lambda match: code(match, kept), value)
            if isinstance(value, dict):
                return {hide(key, kept): hide(inner, kept) for key, inner in value.items()}
            return [hide(inner, kept) for inner in value] if isinstance(value, list) else value

        return hide

    def has_hidden(self, text: str) -> bool:
        return self._hiding_code in text

    def reveal(self, text: str) -> str:
        return self._hidden.sub(lambda match: chr(int(match[1])), text)

    def encode(self, text: str) -> list[int]:
        """The tokens of a rendered prompt, in which what was hidden is ordinary text."""
        backend, real_ids = self._aliased
        text = self.reveal(self._spelling.sub(lambda match: self._alias(match[0]), text))
        return [real_ids.get(token, token) for token in backend.encode_batch_fast([text])[0].ids]

    def _alias(self, spelling: str) -> str:
        return f"<{self._alias_code}{self.ids[spelling]}>" if spelling in self.ids else spelling

    @functools.cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The second tokenizer, which shares the first one's vocabulary, and the real ids of its added tokens."""
        backend = tokenizers.Tokenizer(self._backend.model)
        backend.normalizer = self._backend.normalizer
        backend.pre_tokenizer = self._backend.pre_tokenizer
        added = {
            token_id: tokenizers.AddedToken(
                self._alias(token.content),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in self._backend.get_added_tokens_decoder().items()
        }
        backend.add_tokens(list(added.values()))
        real_ids = {token.content: token_id for token_id, token in added.items()}
        aliases = backend.get_added_tokens_decoder()
        return backend, {alias_id: real_ids[token.content] for alias_id, token in aliases.items()}


def any_word(words: Iterable[str]) -> str:
    """A regular expression for the longest of `words` at a place. As a tree, it is as fast for many as for few."""
    endings: dict[str, list[str]] = {}
    for word in words:
        endings.setdefault(word[:1], []).append(word[1:])
    options = [re.escape(first) + any_word(rest) for first, rest in endings.items() if first]
    if not options:
        return "" if endings else "(?!)"
    if "" in endings:
        return f"(?:{'|'.join(options)})?"
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"
