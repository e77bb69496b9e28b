"""llguidance's view of the vocabulary, which routers check grammars against and workers enforce them on."""

import contextlib
import functools
from typing import TYPE_CHECKING

from moesaic.protos.worker_pb2 import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLParserLimits, LLTokenizer

# Building the view holds the interpreter lock for about a second per 100,000 tokens, which pauses every stream.
# Above this size it is built before serving. Below, the first grammar pays, and a cluster without any saves the memory.
LARGE_VOCABULARY = 1 << 13


def build_early(vocabulary: Vocabulary) -> None:
    with contextlib.suppress(ValueError):  # which a request with a grammar will be told
        grammar_tokenizer(vocabulary)


def parser_limits() -> "LLParserLimits":
    """The bounds on llguidance's work. Routers try a grammar under the same bounds that workers run it under."""
    from llguidance import LLParserLimits

    return LLParserLimits(verbose_errors=False)


def grammar_tokenizer(vocabulary: Vocabulary) -> "LLTokenizer":
    return _build(vocabulary.tokenizer_json, vocabulary.size, tuple(vocabulary.eos_ids))


@functools.lru_cache(maxsize=2)
def _build(tokenizer_json: str, size: int, eos_ids: tuple[int, ...]) -> "LLTokenizer":
    from llguidance import LLTokenizer  # a worker that sees no grammar can do without it

    return LLTokenizer(tokenizer_json, n_vocab=size, eos_token=list(eos_ids))
