"""The texts on which `moesaic convert` calibrates."""

import argparse
import inspect
from pathlib import Path
from pydoc_data.topics import topics

from moesaic.cluster.machine.memory import usable_bytes
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.cluster.user_io.text_files import is_damaged, read_text
from moesaic.protos.errors import ConfigError
from moesaic.router.text.tokenizer import Tokenizer
from moesaic.workers.models.model import Model

_PASSAGE_TOKENS = 256
_BYTES_PER_ELEMENT = 48  # of a token's row: all passages go through a layer together
_MOST_CHARACTERS_PER_TOKEN = 16


def calibration_passages(model: Model, file: Path | None, tokens: int) -> list[list[int]]:
    """Passages of one length from all over the file. Without one, they are Python's own prose and code."""
    text = "\n\n".join([*dict.fromkeys(topics.values()), inspect.getsource(argparse)])
    if file and is_damaged(text := read_text(file, "calibration text")):
        raise ConfigError(f"{file} is not UTF-8 or UTF-16 text: save it as UTF-8")
    length = min(_PASSAGE_TOKENS, model.spec.max_positions, tokens)
    tokenizer, count = Tokenizer(model.folder), max(min(tokens, len(text)) // length, 1)
    if (size_bytes := count * length * model.spec.width * _BYTES_PER_ELEMENT) > usable_bytes():
        raise ConfigError(
            f"calibrating on {count * length:,} tokens takes about {format_size(size_bytes)}, and"
            f" {format_size(usable_bytes())} are free: lower --calibration-tokens"
        )
    stride = max(len(text) // count, 1)
    passages = [
        tokenizer.encode(text[start : start + min(stride, length * _MOST_CHARACTERS_PER_TOKEN)]).ids[:length]
        for start in range(0, stride * count, stride)
    ]
    if 2 * len(whole := [passage for passage in passages if len(passage) == length]) > count:
        return whole
    ids = tokenizer.encode(text).ids[:tokens]  # the text is short, so all of it is needed
    if len(ids) < length:
        raise ConfigError(f"{file} has {len(ids)} tokens, and calibration needs at least {length}")
    return [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]
