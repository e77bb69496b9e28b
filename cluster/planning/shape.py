"""A model's sizes, as far as its config.json tells them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from moesaic.cluster.config import Config, settle
from moesaic.workers.kernels.formats import ExpertFormat, Quantization
from moesaic.workers.models.config import ModelConfig
from moesaic.workers.models.families import describe_model
from moesaic.workers.models.spec import ModelSpec


@dataclass(frozen=True)
class Shape:
    spec: ModelSpec
    dtype: str
    expert_format: ExpertFormat

    @classmethod
    def of(cls, folder: Path, config: Config) -> Self:
        """Layers that a quantized checkpoint leaves plain are counted as quantized."""
        (_, spec), values = describe_model(folder), ModelConfig(folder).values
        stored = values.get("dtype", values.get("torch_dtype", "bfloat16"))
        dtype = settle(config.dtype, "bfloat16" if stored == "bfloat16" else "float32")
        forms = []
        if quantization := values.get("quantization_config"):
            weights = next(iter(quantization["config_groups"].values()))["weights"]
            bits, group = weights.get("num_bits") or 8, weights.get("group_size") or 0
            forms = [Quantization(bits, group if group > 0 else inputs) for inputs in (spec.width, spec.expert_width)]
        return cls(spec, dtype, ExpertFormat(spec.width, spec.expert_width, *forms))

    @property
    def element_bytes(self) -> int:
        return 2 if self.dtype == "bfloat16" else 4

    @property
    def row_bytes(self) -> int:
        return self.spec.width * self.element_bytes

    @property
    def layer_elements(self) -> int:
        """What every token is multiplied with in one layer."""
        spec = self.spec
        return spec.width * (
            2 * (spec.query_heads + spec.kv_heads) * spec.head_dim + spec.experts + 3 * spec.shared_width
        )

    @property
    def head_elements(self) -> int:
        return self.spec.vocab_size * self.spec.width

    @property
    def dense_bytes(self) -> int:
        tables = self.head_elements * (1 if self.spec.tied_embeddings else 2)
        return (self.spec.layers * self.layer_elements + tables) * self.element_bytes

    @property
    def expert_elements(self) -> int:
        return 3 * self.spec.width * self.spec.expert_width

    @property
    def expert_bytes(self) -> int:
        return sum(self.expert_format.matrix_bytes(self.element_bytes))

    @property
    def all_experts_bytes(self) -> int:
        return self.spec.layers * self.spec.experts * self.expert_bytes

    @property
    def kv_bytes(self) -> int:
        """For one token in one layer."""
        return 2 * self.spec.kv_heads * self.spec.head_dim * self.element_bytes

    @property
    def attention_flops(self) -> int:
        """For one pair of tokens in one layer."""
        return 4 * self.spec.query_heads * self.spec.head_dim
