"""What routers, attention workers and encoder workers agree on about a deployment's images."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

MAX_IMAGE_TOKENS = 1 << 15  # of one request's images together
HELD_IMAGE_TOKENS = 2 * MAX_IMAGE_TOKENS  # whose rows an attention worker holds at once
ENCODER_CACHE_BYTES = 256 << 20  # of the rows that an encoder worker remembers


@dataclass(frozen=True)
class ImageSettings:
    """How a deployment turns an image into tokens.

    A "grid" scales the image, and has a token for each square of it. "tiles" cuts it into tiles of a fixed size.
    """

    scheme: Literal["grid", "tiles"]
    processor: Mapping[str, Any]  # the arguments of transformers' image processor
    token_id: int  # of the placeholder
    tile_tokens: int = 0
