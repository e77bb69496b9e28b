"""What a checkpoint's small files say about its images. It imports neither torch nor transformers."""

import math
from pathlib import Path
from typing import Any

from moesaic.protos.contracts.checkpoint_files import read_json
from moesaic.protos.contracts.images import ImageSettings
from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint.index import FLOATS, Extent
from moesaic.workers.models.config.values import Values
from moesaic.workers.models.model import Model

_NOT_ARGUMENTS = ("image_processor_type", "processor_class")
_GRID_KEYS = {  # each of the processor's keys, with the tower's name for it and the processor's default
    "patch_size": ("patch_size", 14),
    "merge_size": ("spatial_merge_size", 2),
    "temporal_patch_size": ("temporal_patch_size", 2),
}


def tower_tensors(model: Model) -> dict[str, Extent]:
    """The vision tower's tensors, by their names within it. Raises `CheckpointError` if it cannot be loaded."""
    if not (vision := model.spec.vision):
        raise CheckpointError("its family has no vision tower that is supported")
    if vision.deep_layers >= model.spec.depth:
        raise CheckpointError("its config.json has as many deepstack_visual_indexes as layers, which is not supported")
    assert model.matrices
    tensors = {own: extent for extent in model.matrices.checkpoint if (own := vision.name_in_tower(extent.name))}
    if not tensors:
        raise CheckpointError("its checkpoint has no vision tower")
    if quantized := [extent.name for extent in tensors.values() if extent.dtype not in FLOATS]:
        raise CheckpointError(f"its vision tower is quantized ({min(quantized)}), which is not supported")
    return tensors


def image_settings(model: Model, most_tokens: int) -> ImageSettings:
    """Settings that scale each image down to `most_tokens`. Raises `CheckpointError` if images cannot be served."""
    tower_tensors(model)
    vision = model.spec.vision
    assert vision
    processor = _read_processor(model.folder)
    processor.require("do_resize", True)
    _check_agreement(processor, model.folder / "config.json", has_tiles=bool(vision.tile_tokens))
    if vision.tile_tokens:
        return ImageSettings(
            "tiles", _fewer_tiles(processor, most_tokens // vision.tile_tokens), vision.token_id, vision.tile_tokens
        )
    return ImageSettings("grid", _smaller_grid(processor, most_tokens), vision.token_id)


def _read_processor(folder: Path) -> Values:
    """transformers has two places for the settings, and prefers the first."""
    path = folder / "processor_config.json"
    values = read_json(path).get("image_processor") if path.exists() else None
    if not isinstance(values, dict):
        if not (path := folder / "preprocessor_config.json").exists():
            raise CheckpointError(f"its folder has no {path.name}")
        values = read_json(path)
    return Values(path, {key: value for key, value in values.items() if key not in _NOT_ARGUMENTS})


def _check_agreement(processor: Values, config_path: Path, has_tiles: bool) -> None:
    """The processor must cut an image into the pieces that the tower expects, or every image would fail."""
    tower = Values(config_path, read_json(config_path)).section("vision_config")
    if has_tiles:
        cuts = {"image_size": ("max_image_size.longest_edge", _tile_side(processor))}
    else:
        cuts = {own: (key, _grid_size(processor, key)) for key, (own, _) in _GRID_KEYS.items()}
    for tower_key, (key, size) in cuts.items():
        if size != tower.get(tower_key, size):
            raise processor.wrong(key, size, f"{tower[tower_key]}, as vision_config.{tower_key} in config.json is")


def _grid_size(processor: Values, key: str) -> int:
    _, default = _GRID_KEYS[key]
    return processor.count(key, default)


def _tile_side(processor: Values) -> int:
    return Values(processor.path, processor.section("max_image_size")).count("longest_edge", 364)


def _smaller_grid(processor: Values, most_tokens: int) -> dict[str, Any]:
    """Qwen's processor calls its bounds on the pixels "edges", and has older names for both."""
    size = Values(processor.path, processor.section("size"))
    token_pixels = (_grid_size(processor, "patch_size") * _grid_size(processor, "merge_size")) ** 2
    most = min(processor.count("max_pixels", size.count("longest_edge", 28 * 28 * 1280)), most_tokens * token_pixels)
    least = min(processor.count("min_pixels", size.count("shortest_edge", 56 * 56)), most)
    others = {key: value for key, value in processor.values.items() if key not in ("min_pixels", "max_pixels")}
    return others | {"size": {"shortest_edge": least, "longest_edge": most}}


def _fewer_tiles(processor: Values, most_tiles: int) -> dict[str, Any]:
    """An image has a square of tiles at most, and one more for the whole. The defaults are the processor's own."""
    tile_side = _tile_side(processor)
    side = Values(processor.path, processor.section("size")).count("longest_edge", 4 * 364)
    tiles_across = min(math.ceil(side / tile_side), math.isqrt(max(most_tiles - 1, 1)))
    return processor.values | {"size": {"longest_edge": tiles_across * tile_side}}
