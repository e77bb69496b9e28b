"""The tokens that stand for an image of a given size, as transformers' processors write them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from moesaic.protos.contracts.images import ImageSettings

_TILE_START = "<fake_token_around_image>"


class Placeholders(NamedTuple):
    """One image's part of a prompt."""

    text: str  # in which one placeholder stands for each run of them
    runs: int
    run_tokens: int
    columns: int = 0  # if the tokens form a grid


def placeholders_for(settings: ImageSettings, placeholder: str) -> Callable[[int, int], Placeholders]:
    """The function from an image's width and height to its placeholders. It can be pickled."""
    if settings.scheme == "grid":
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        return partial(_grid, Qwen2VLImageProcessorPil(**settings.processor), placeholder)
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    return partial(_tiles, Idefics3ImageProcessorPil(**settings.processor), placeholder, settings.tile_tokens)


def _grid(processor: Any, placeholder: str, width: int, height: int) -> Placeholders:
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    side = processor.patch_size * processor.merge_size
    height, width = smart_resize(height, width, side, processor.size.shortest_edge, processor.size.longest_edge)
    return Placeholders(placeholder, 1, (height // side) * (width // side), width // side)


def _tiles(processor: Any, placeholder: str, tile_tokens: int, width: int, height: int) -> Placeholders:
    """The tiles come row by row, and then the whole image as one more."""
    _, rows, columns = processor.get_number_of_image_patches(height, width)
    lines = [
        "".join(f"{_TILE_START}<row_{row + 1}_col_{column + 1}>{placeholder}" for column in range(columns)) + "\n"
        for row in range(rows)
    ]
    whole = f"{_TILE_START}<global-img>{placeholder}{_TILE_START}"
    return Placeholders("\n".join(["".join(lines), whole]) if lines else whole, rows * columns + 1, tile_tokens)
