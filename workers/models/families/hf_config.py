"""Typed access to a checkpoint's config.json, and the settings that all families spell alike."""

import math
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from moesaic.protos.contracts.checkpoint_files import read_json
from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.layers.grouped_attention import GroupedAttention
from moesaic.workers.models.layers.layer import LayerSpec
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.layers.rope import Rope, Yarn

EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")


class ModelConfig:
    """A checkpoint's config.json. Its getters refuse a wrong value by name, and take null for absent."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self._path = path
        self.values = {key: value for key, value in values.items() if value is not None}

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(folder / "config.json", read_json(folder / "config.json"))

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or value < least:
            raise self._wrong(key, value, "a positive integer" if least else "a whole number")
        return value

    def number(self, key: str, default: float) -> float:
        """A default of 0 makes the key required."""
        value = self.values.get(key, default or None)
        if not isinstance(value, int | float) or isinstance(value, bool) or not 0 < value < math.inf:
            raise self._wrong(key, value, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.values.get(key, default)
        if not isinstance(value, bool):
            raise self._wrong(key, value, "true or false")
        return value

    def items(self, key: str) -> list[Any]:
        if not isinstance(value := self.values.get(key, []), list):
            raise self._wrong(key, value, "a list")
        return value

    def require(self, key: str, *supported: object) -> object:
        """Refuse any value but those that are implemented. The first is the default."""
        if (value := self.values.get(key, supported[0])) not in supported:
            raise self._wrong(key, value, f"{' or '.join(map(repr, supported))}, since no other is supported")
        return value

    @property
    def depth(self) -> int:
        return self.count("num_hidden_layers")

    def model(self, layers: Sequence[LayerSpec], positions: int, **fields: Any) -> ModelSpec:
        """The model around these layers. `positions` is the family's default context."""
        self.require("hidden_act", "silu")
        positions = self.count("max_position_embeddings", positions)
        # Qwen's users add YaRN without raising max_position_embeddings.
        for yarn in filter(None, {layer.mixer.rope.yarn for layer in layers}):
            positions = max(positions, int(yarn.factor * yarn.original_positions))
        return ModelSpec(
            vocab_size=self.count("vocab_size"),
            max_positions=positions,
            width=self.count("hidden_size"),
            tied_embeddings=self.flag("tie_word_embeddings", False),
            layers=tuple(layers),
            **fields,
        )

    def experts(self) -> int:
        return self.count(next((key for key in EXPERT_COUNT_KEYS if key in self.values), EXPERT_COUNT_KEYS[0]))

    def grouped_attention(
        self, theta: float, head_dim: int = 0, rotary_share: float = 1, default_rope: Mapping[str, Any] | None = None
    ) -> GroupedAttention:
        """The arguments are the family's defaults."""
        queries = self.count("num_attention_heads")
        head_dim = self.count("head_dim", head_dim or self.count("hidden_size") // queries)
        rope = self.rope(head_dim, theta, rotary_share, default_rope)
        return GroupedAttention(queries, self.count("num_key_value_heads", queries), head_dim, head_dim**-0.5, rope)

    def windows(self, window: int, default_layers: Container[int]) -> list[int]:
        """Each layer's window, or 0. `default_layers` have one if `layer_types` does not say which do."""
        kinds = self.items("layer_types")
        if not kinds:
            return [window if layer in default_layers else 0 for layer in range(self.depth)]
        known = ("full_attention", "sliding_attention")
        if len(kinds) != self.depth or not all(kind in known for kind in kinds):
            raise self._wrong("layer_types", kinds, f"{' or '.join(known)} for each layer")
        return [window if kind == "sliding_attention" else 0 for kind in kinds]

    def rope(self, head_dim: int, theta: float, share: float = 1, default: Mapping[str, Any] | None = None) -> Rope:
        """RoPE under any of its spellings. `share` is the part of a head that rotates, if the family has such a key."""
        nested = self.values.get("rope_scaling") or self.values.get("rope_parameters") or default or {}
        if not isinstance(nested, Mapping):
            raise self._wrong("the RoPE setting", nested, "an object")
        own = ModelConfig(self._path, self.values | ModelConfig(self._path, nested).values)
        kind = nested.get("rope_type", nested.get("type", "default"))
        if kind not in ("default", "yarn"):
            raise self._wrong("the RoPE type", kind, "'default' or 'yarn', since no other is supported")
        if share == 1:
            own.require("partial_rotary_factor", 1)
        dim = int(head_dim * own.number("partial_rotary_factor", share))
        return Rope(dim, own.number("rope_theta", theta), own._yarn() if kind == "yarn" else None)

    def _yarn(self) -> Yarn:
        positions = self.count("max_position_embeddings")
        original = self.count("original_max_position_embeddings", positions)
        factor = self.number("factor", positions / original if positions > original else 0)

        def growth(key: str) -> float:
            return 1 + 0.1 * math.log(max(factor, 1)) * (self.number(key, 0) if self.values.get(key) else 0)

        has_both = self.values.get("mscale") and self.values.get("mscale_all_dim")
        amplitude = growth("mscale") / growth("mscale_all_dim") if has_both else 1 + 0.1 * math.log(max(factor, 1))
        return Yarn(
            factor=factor,
            original_positions=original,
            beta_fast=self.number("beta_fast", 32),
            beta_slow=self.number("beta_slow", 1),
            truncates=self.flag("truncate", True),
            amplitude=self.number("attention_factor", amplitude),
            latent_scale=growth("mscale_all_dim") ** 2,
        )

    def _wrong(self, key: str, value: Any, expected: str) -> CheckpointError:
        found = "missing" if value is None else repr(value)
        return CheckpointError(f"{key} in {self._path} is {found}, but must be {expected}")
