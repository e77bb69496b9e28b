"""Refusing a text that has far too many tokens, without tokenizing all of it."""

from moesaic.protos.errors import ContextLengthError, InvalidRequestError
from moesaic.router.text.tokenizer import Tokenizer

# /tokenize and /detokenize take twice the context, so that a client can measure a prompt before it shortens it.
_LEAST_TOKENIZE_LIMIT = 1 << 18
_LEAST_TOTAL_LIMIT = 1 << 20
_PIECE_CHARACTERS = 2048  # short pieces stay in the processor's cache
_TOKENS_PER_CUT = 16  # more than a cut in the middle of a word can add


def tokenize_limit(context_tokens: int) -> int:
    return max(2 * context_tokens, _LEAST_TOKENIZE_LIMIT)


def total_limit(context_tokens: int) -> int:
    """The most tokens that all prompts of a request may have together."""
    return max(context_tokens, _LEAST_TOTAL_LIMIT)


def check_prompt_text(text: str, tokenizer: Tokenizer, context_tokens: int) -> None:
    """Refuse a prompt that is sure to exceed the context. One that passes is short enough to tokenize whole."""
    if least := _tokens_past(text, tokenizer, context_tokens):
        raise ContextLengthError(
            f"This model's maximum context length is {context_tokens} tokens, and the prompt has at least {least}"
        )


def check_text_to_tokenize(text: str, tokenizer: Tokenizer, context_tokens: int) -> None:
    limit = tokenize_limit(context_tokens)
    if least := _tokens_past(text, tokenizer, limit):
        raise InvalidRequestError(f"the text has at least {least:,} tokens, and the limit is {limit:,}")


def _tokens_past(text: str, tokenizer: Tokenizer, limit: int) -> int | None:
    """A lower bound on the text's tokens if that is above `limit`. None if the text cannot be far above the limit."""
    counted = 0
    bytes_left = len(text.encode())
    for start in range(0, len(text), _PIECE_CHARACTERS):
        if counted + bytes_left <= tokenize_limit(limit):  # a token has at least one byte
            break
        piece = text[start : start + _PIECE_CHARACTERS]
        counted += len(tokenizer.encode(piece, add_special_tokens=False)) - _TOKENS_PER_CUT
        bytes_left -= len(piece.encode())
        if counted > limit:
            return counted
    return None
