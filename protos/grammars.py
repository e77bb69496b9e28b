"""llguidance's view of the vocabulary, which routers check grammars against and workers enforce them on."""

import functools
from typing import TYPE_CHECKING

from moesaic.protos.worker_pb2 import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLTokenizer


def grammar_tokenizer(vocabulary: Vocabulary) -> "LLTokenizer":
    """The first call for a vocabulary takes up to a second."""
    return _build(vocabulary.tokenizer_json, vocabulary.size, tuple(vocabulary.eos_ids))


@functools.lru_cache(maxsize=2)
def _build(tokenizer_json: str, size: int, eos_ids: tuple[int, ...]) -> "LLTokenizer":
    from llguidance import LLTokenizer  # a worker that sees no grammar can do without it

    return LLTokenizer(tokenizer_json, n_vocab=size, eos_token=list(eos_ids))
