"""Tokenizing a request's bad words and the markers of thoughts, for workers, which have no tokenizer."""

from moesaic.protos.inference_pb2 import Sampling
from moesaic.protos.worker_pb2 import TokenRules
from moesaic.router.messages.validation import MAX_TOKEN_ENTRIES, check_count
from moesaic.router.text.tokenizer import Tokenizer


def build_rules(
    sampling: Sampling, thought_markers: tuple[str, str] | None, tokenizer: Tokenizer, vocab_size: int
) -> TokenRules | None:
    """The rules for a worker, or None if the request needs none. Without `thought_markers`, no budget applies."""
    has_budget = sampling.HasField("thinking_token_budget") and sampling.thinking_token_budget >= 0
    if not (sampling.bad_words or sampling.allowed_token_ids or (has_budget and thought_markers)):
        return None
    rules = TokenRules(vocab_size=vocab_size)
    if has_budget and thought_markers:
        start, end = thought_markers
        rules.thoughts_start.extend(tokenizer.encode_inside(start))
        rules.thoughts_end.extend(tokenizer.encode_inside(end))
        if rules.thoughts_end[0] in tokenizer.added_ids.values():  # the rest only leads into the answer
            rules.thoughts_end_marker = 1
    tokens = 0
    for text in dict.fromkeys(text for word in sampling.bad_words for text in _spellings(word)):
        token_ids = tokenizer.encode_inside(text)
        tokens += len(token_ids)
        check_count("bad_words", tokens, "tokens or more, with and without a space", MAX_TOKEN_ENTRIES)
        if token_ids and max(token_ids) < vocab_size:  # the model cannot write any other
            rules.bad_words.add(token_ids=token_ids)
    return rules


def _spellings(word: str) -> tuple[str, ...]:
    bare = word.lstrip(" ")
    return (bare, f" {bare}") if bare else (word,)
