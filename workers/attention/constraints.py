"""Compiling one router's grammars."""

import functools

from moesaic.protos.grammars import grammar_tokenizer
from moesaic.protos.worker_pb2 import Vocabulary
from moesaic.workers.attention.sequence import Constraint

_KEPT = 32  # an agent sends the same tools with every request


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        from llguidance import LLMatcher, LLParserLimits

        tokenizer = grammar_tokenizer(vocabulary)
        limits = LLParserLimits(verbose_errors=False)  # or an error would quote the output
        self._compile = functools.lru_cache(_KEPT)(lambda text: LLMatcher(tokenizer, text, log_level=0, limits=limits))

    def start(self, grammar: str) -> Constraint:
        """One that does not compile fails at its first token."""
        return self._compile(grammar).deep_copy()
