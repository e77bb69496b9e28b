"""The settings in config.json that all families spell alike."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from moesaic.protos.contracts.checkpoint_files import read_json
from moesaic.workers.models.config.rope_types import read_rope
from moesaic.workers.models.config.values import Values
from moesaic.workers.models.layers.layer import LayerSpec
from moesaic.workers.models.layers.mixers.grouped_attention import GroupedAttention
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.layers.rope import Rope

EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_OF_THE_WHOLE_MODEL = ("model_type", "quantization_config", "tie_word_embeddings")


class ModelConfig(Values):
    """A checkpoint's config.json. Of a model that also takes images, it has the settings of the text part on top."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        outer = Values(folder / "config.json", read_json(folder / "config.json"))
        text = Values(outer.path, outer.section("text_config"))
        # The whole model's class and quantization decide what the checkpoint holds.
        whole = {key: outer.values[key] for key in _OF_THE_WHOLE_MODEL if key in outer.values}
        return cls(outer.path, outer.values | text.values | whole)

    def with_defaults(self, **defaults: object) -> Self:
        """A copy that has these values wherever config.json has none."""
        return type(self)(self.path, defaults | self.values)

    @property
    def depth(self) -> int:
        return self.count("num_hidden_layers")

    def model(self, layers: Sequence[LayerSpec], positions: int, activation: str = "silu", **fields: Any) -> ModelSpec:
        """The model around these layers. `positions` is the family's default context, and `activation` its only one."""
        self.require("hidden_act", activation)
        positions = self.count("max_position_embeddings", positions)
        # Qwen's users add YaRN without raising max_position_embeddings.
        for yarn in filter(None, {rope.yarn for layer in layers if layer.mixer for rope in layer.mixer.ropes}):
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
        self,
        theta: float,
        head_dim: int = 0,
        rotary_share: float | None = None,
        default_rope: Mapping[str, Any] | None = None,
    ) -> GroupedAttention:
        """The attention that the usual keys describe. The arguments are the family's defaults."""
        queries = self.count("num_attention_heads")
        head_dim = self.count("head_dim", head_dim or self.count("hidden_size") // queries)
        rope = self.rope(head_dim, theta, rotary_share, default_rope)
        return GroupedAttention(queries, self.count("num_key_value_heads", queries), head_dim, head_dim**-0.5, rope)

    def layer_kinds(self, key: str, known: Sequence[str]) -> list[str]:
        """A list with an entry for each layer, or an empty one if the key is absent."""
        kinds = self.items(key)
        if kinds and (len(kinds) != self.depth or not all(kind in known for kind in kinds)):
            raise self.wrong(key, kinds, f"{' or '.join(known)} for each layer")
        return kinds

    def optional_window(self) -> int:
        """The sliding window of a family that turns it on with `use_sliding_window`, or 0."""
        return self.count("sliding_window", 0, least=0) if self.flag("use_sliding_window", False) else 0

    def windows(self, window: int, default_layers: Container[int]) -> list[int]:
        """Each layer's window, or 0. `default_layers` have one if `layer_types` does not say which do."""
        kinds = self.layer_kinds("layer_types", ("full_attention", "sliding_attention"))
        if not kinds:
            return [window if layer in default_layers else 0 for layer in range(self.depth)]
        return [window if kind == "sliding_attention" else 0 for kind in kinds]

    def rope(
        self, head_dim: int, theta: float, share: float | None = None, default: Mapping[str, Any] | None = None
    ) -> Rope:
        """RoPE under any of its spellings. `share` is the part of a head that rotates, if the family has such a key."""
        nested = self.values.get("rope_scaling") or self.values.get("rope_parameters") or default or {}
        return self.rope_from(nested, head_dim, theta, share)

    def rope_from(self, nested: object, head_dim: int, theta: float, share: float | None = None) -> Rope:
        """As `rope`, with these settings in place of the whole model's."""
        if not isinstance(nested, Mapping):
            raise self.wrong("the RoPE setting", nested, "an object")
        own = Values(self.path, self.values | Values(self.path, nested).values)
        return read_rope(own, nested.get("rope_type", nested.get("type", "default")), head_dim, theta, share)
