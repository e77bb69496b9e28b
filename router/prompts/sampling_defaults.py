"""Filling in the sampling fields that a request leaves unset."""

import logging
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from moesaic.protos.contracts.checkpoint_files import read_json
from moesaic.protos.contracts.settings import SamplingDefaults
from moesaic.protos.inference_pb2 import Sampling

logger = logging.getLogger(__name__)

# For each key of generation_config.json that counts: its field, its type, and its lowest and highest value.
_CHECKPOINT_KEYS: dict[str, tuple[str, type, float, float]] = {
    "max_new_tokens": ("max_tokens", int, 1, 1 << 62),
    "temperature": ("temperature", float, 0, 1 << 62),
    "top_k": ("top_k", int, 0, 1 << 62),
    "top_p": ("top_p", float, 0, 1),
    "min_p": ("min_p", float, 0, 1),
    "repetition_penalty": ("repetition_penalty", float, 0.01, 100),
}


def default_values(folder: Path, settings: SamplingDefaults) -> dict[str, float]:
    """The default of each sampling field that has one. The config's values take precedence over the checkpoint's."""
    path = folder / "generation_config.json"
    from_checkpoint = _checkpoint_values(path) if settings.from_checkpoint and path.exists() else {}
    return from_checkpoint | dict(settings.values)


def with_defaults(sampling: Sampling, room: int, eos_ids: Iterable[int], defaults: Mapping[str, float]) -> Sampling:
    """`sampling` as a worker needs it. `room` is the most tokens that the answer could have."""
    values: dict[str, Any] = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, **defaults}
    values["max_tokens"] = min(max(values.get("max_tokens", math.inf), sampling.min_tokens), room)
    filled = Sampling(n=1, **values)
    filled.MergeFrom(sampling)
    if not filled.ignore_eos:
        filled.stop_token_ids.extend(eos_ids)
    return filled


def _checkpoint_values(path: Path) -> dict[str, float]:
    config = read_json(path)
    values = {}
    for key, (field, kind, low, high) in _CHECKPOINT_KEYS.items():
        if (value := config.get(key)) is None:
            continue
        if type(value) in (int, float) and low <= value <= high and kind(value) == value:
            values[field] = kind(value)
        else:
            logger.warning("ignoring %s in %s, which cannot be %r", key, path, value)
    if config.get("do_sample") is False:
        values["temperature"] = 0
    return values
