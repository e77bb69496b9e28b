"""Where a prompt's images are, and how they move the positions that RoPE goes by."""

import copy
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from moesaic.protos.worker_pb2 import PromptImage


class Image(NamedTuple):
    """One image of a prompt.

    A grid of tokens takes only as many of RoPE's positions as its longer side has tokens. So the text after it *lags*:
    RoPE's position is less than the token's place in the sequence.
    """

    message: PromptImage
    digest: bytes
    start: int
    end: int  # after its last placeholder
    tokens: int  # its placeholders
    lag_before: int
    lag_after: int


class ChunkImages(NamedTuple):
    """What a runner needs for a chunk of a sequence that has images. Neither part changes once it is in a plan."""

    images: tuple[Image, ...]
    rows: Mapping[bytes, bytearray]  # by digest, as the encoder sent them, for at least the images in the chunk


def read_images(messages: Iterable[PromptImage]) -> tuple[Image, ...]:
    images = []
    lag = 0
    for message in map(copy.deepcopy, messages):  # a part of the job would keep all of it in memory
        tokens = len(message.run_starts) * message.run_tokens
        saved = tokens - max(message.columns, tokens // message.columns) if message.columns else 0
        end = message.run_starts[-1] + message.run_tokens
        images.append(Image(message, message.digest, message.run_starts[0], end, tokens, lag, lag + saved))
        lag += saved
    return tuple(images)
