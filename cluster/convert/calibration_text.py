"""Choosing the sample text that `moesaic convert` runs through a model to calibrate its rounding."""

import argparse
import inspect
from pathlib import Path
from pydoc_data.topics import topics

from moesaic.cluster.machine.limits import usable_bytes
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.cluster.user_io.text_files import read_text
from moesaic.protos.errors import ConfigError
from moesaic.router.text.tokenizer import Tokenizer
from moesaic.workers.models.model import Model

_PASSAGE_TOKENS = 256
_BYTES_PER_ELEMENT = 48  # memory for each element of a token's row, since all passages go through a layer together
_MAX_CHARACTERS_PER_TOKEN = 16
# Rounding that is tuned to one subject does worse on others than plain rounding, so this has a little of many.
_PROSE = Path(__file__).with_name("calibration_prose.txt")


def calibration_passages(model: Model, file: Path | None, tokens: int) -> list[list[int]]:
    """Return token ids: passages of equal length from all over the text, with at most `tokens` tokens in all."""
    texts = [read_text(file, "calibration text")] if file else [_PROSE.read_text("utf-8"), _python_text()]
    length = min(_PASSAGE_TOKENS, model.spec.max_positions, tokens)
    tokenizer = Tokenizer(model.folder)
    count = max(min(tokens, sum(map(len, texts))) // length, 1)
    size_bytes = count * length * model.spec.width * _BYTES_PER_ELEMENT
    if size_bytes > usable_bytes():
        raise ConfigError(
            f"calibrating on {count * length:,} tokens takes about {format_size(size_bytes)}, and"
            f" {format_size(usable_bytes())} are free: lower --calibration-tokens"
        )
    passages: list[list[int]] = []
    for index, text in enumerate(texts):  # each has an equal share, and leaves what it cannot fill to the next
        if share := (count - len(passages)) // (len(texts) - index):
            passages += _cut(text, tokenizer, share, length)
    if not passages:
        found = len(tokenizer.encode(texts[0]).ids)
        raise ConfigError(f"{file} has {found} tokens, and calibration needs at least {length}")
    return passages


def _cut(text: str, tokenizer: Tokenizer, count: int, length: int) -> list[list[int]]:
    """At most `count` passages."""
    stride = max(len(text) // count, 1)
    passages = [
        tokenizer.encode(text[start : start + min(stride, length * _MAX_CHARACTERS_PER_TOKEN)]).ids[:length]
        for start in range(0, stride * count, stride)
    ]
    full_passages = [passage for passage in passages if len(passage) == length]
    if 2 * len(full_passages) > count:
        return full_passages
    ids = tokenizer.encode(text).ids[: count * length]  # the text is short, so all of it is needed
    return [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]


def _python_text() -> str:
    """Prose and code that every Python installation has: its language reference and one of its modules."""
    return "\n\n".join([*dict.fromkeys(topics.values()), inspect.getsource(argparse)])
