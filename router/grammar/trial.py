"""Trying a grammar as a worker would use it. Some faults show only when its masks are computed."""

import functools
import random

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from moesaic.protos.contracts.grammar_vocabulary import parser_limits

_TRIAL_TOKENS = 8


@functools.lru_cache(maxsize=64)  # an agent sends the same tools with every request
def trial_error(grammar: str, tokenizer: LLTokenizer) -> str:
    """Why the grammar fails to compile, or to give the first few tokens of an answer. Empty if it does not fail."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=parser_limits())
    chooser = random.Random(0)
    for _ in range(_TRIAL_TOKENS):
        if matcher.is_stopped():
            break
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"))
        if matcher.is_stopped() or not len(allowed):
            break
        matcher.consume_token(int(allowed[chooser.randrange(len(allowed))]))
    return matcher.get_error().partition("\n")[0].rpartition("): ")[2]
