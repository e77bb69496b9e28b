"""Typed access to a checkpoint's config.json."""

import math
from pathlib import Path
from typing import Any

from moesaic.protos.errors import CheckpointError
from moesaic.protos.files import read_json


class ModelConfig:
    """A key that is null counts as absent."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "config.json"
        self.values = {key: value for key, value in read_json(self._path).items() if value is not None}

    def count(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or value < 1:
            raise self._wrong(key, value, "a positive integer")
        return value

    def number(self, key: str, default: float) -> float:
        return self._positive(key, self.values.get(key, default))

    def flag(self, key: str, default: bool) -> bool:
        value = self.values.get(key, default)
        if not isinstance(value, bool):
            raise self._wrong(key, value, "true or false")
        return value

    def require(self, key: str, supported: str) -> None:
        """Refuse any value but the one that is implemented."""
        if (value := self.values.get(key, supported)) != supported:
            raise self._wrong(key, value, f"'{supported}', the only one supported")

    def rope_theta(self, default: float) -> float:
        """The base of plain RoPE, under any of its spellings. Scaled RoPE is refused."""
        rope = self.values.get("rope_scaling") or self.values.get("rope_parameters") or {}
        if not isinstance(rope, dict):
            raise self._wrong("the RoPE setting", rope, "an object")
        if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
            raise self._wrong("the RoPE type", kind, "'default', the only one supported")
        return self._positive("rope_theta", rope.get("rope_theta", self.values.get("rope_theta", default)))

    def _positive(self, key: str, value: Any) -> float:
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self._wrong(key, value, "a positive number")
        return float(value)

    def _wrong(self, key: str, value: Any, expected: str) -> CheckpointError:
        found = "missing" if value is None else repr(value)
        return CheckpointError(f"{key} in {self._path} is {found}, but must be {expected}")
