"""Making up prompts of a given length in tokens, without the model's tokenizer."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

# After a space, each is one token for the usual tokenizers.
_TEXT = """
the of and to in is you that it he was for on are as with his they at be this have from or one had by word but not what
all were we when your can said there use an each which she do how their if will up other about out many then them these
so some her would make like him into time has look two more write go see number no way could people my than first water
been call who its now find long down day did get come made may part over new sound take only little work know place year
live me back give most very after thing our just name good
"""
_WORDS = tuple(f" {word}" for word in _TEXT.split())
_WORD_OF_BYTE = tuple(_WORDS[byte % len(_WORDS)] for byte in range(256))


def new_seed() -> int:
    """An earlier run's prompts may still be in the server's prefix cache, so by default each run has its own."""
    return secrets.randbits(48)


def random_words(key: str, count: int) -> str:
    """The same key gives the same words, and fewer of them are a prefix of more."""
    return "".join(map(_WORD_OF_BYTE.__getitem__, hashlib.shake_128(key.encode()).digest(count)))


@dataclass(frozen=True)
class PromptWriter:
    """Writes prompts for one server, which counts `fixed_tokens + tokens_per_word * words` in a prompt."""

    seed: int
    tokens_per_word: float = 1.0
    fixed_tokens: float = 0.0  # of the chat template

    def write(self, tokens: int, shared: Sequence[tuple[str, int]], own_key: str) -> str:
        """`shared` has the key and the tokens of each piece that the prompt starts with. The rest is its own."""
        words_left = max(1, round((tokens - self.fixed_tokens) / self.tokens_per_word))
        pieces = []
        for key, piece_tokens in shared:
            words = min(words_left, round(piece_tokens / self.tokens_per_word))
            pieces.append(random_words(f"{self.seed} shared {key}", words))
            words_left -= words
        pieces.append(random_words(f"{self.seed} own {own_key}", words_left))
        return "".join(pieces)
