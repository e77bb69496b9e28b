"""Predicting how many tokens an answer will have, from earlier answers like it. It keeps no text."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

_MOST_CLASSES = 8192  # the least recently used go first
_PRIOR_WEIGHT = 4  # a class's mean starts as that of the wider class, as if it had seen so many answers like that
_MEMORY = 200  # answers. Older ones fade, so that a class follows a change in its traffic.
_FIRST_GUESS_TOKENS = 128


class Features(NamedTuple):
    """What is known of an answer before it begins."""

    tenant: str
    is_chat: bool
    has_grammar: bool
    max_tokens: int
    prompt_tokens: int
    opening: bytes = b""  # a hash of the prompt's first tokens, which tells one application from another


@dataclass(slots=True)
class _Mean:
    value: float = 0.0
    count: int = 0


class LengthPredictor:
    """Running means for nested classes of answers, from all answers down to those of one application and size."""

    def __init__(self) -> None:
        self._means: OrderedDict[Hashable, _Mean] = OrderedDict()

    def predict(self, features: Features) -> float:
        tokens = float(_FIRST_GUESS_TOKENS)
        for key in _classes(features):
            if mean := self._means.get(key):
                tokens += (mean.value - tokens) * mean.count / (mean.count + _PRIOR_WEIGHT)
        return min(tokens, features.max_tokens)

    def observe(self, features: Features, tokens: int) -> None:
        for key in _classes(features):
            mean = self._means.setdefault(key, _Mean())
            mean.count = min(mean.count + 1, _MEMORY)
            mean.value += (tokens - mean.value) / mean.count
            self._means.move_to_end(key)
        while len(self._means) > _MOST_CLASSES:
            self._means.popitem(last=False)


def _classes(features: Features) -> Iterator[Hashable]:
    """The keys of the classes that an answer belongs to, the widest first."""
    yield ()
    yield (kind := (features.tenant, features.is_chat, features.has_grammar))
    yield (limited := (kind, features.max_tokens.bit_length()))
    yield limited, features.prompt_tokens.bit_length()
    size = round(4 * math.log2(features.prompt_tokens))
    yield limited, size, b""
    if features.opening:
        yield limited, size // 4, features.opening
