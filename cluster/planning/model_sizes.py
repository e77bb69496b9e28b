"""A model's sizes, as far as its config.json tells them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.workers.kernels.formats import ExpertFormat
from moesaic.workers.models.checkpoint.find_matrix import check_quantization
from moesaic.workers.models.families.hf_config import ModelConfig
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.model import describe_model


@dataclass(frozen=True)
class ModelSizes:
    spec: ModelSpec
    dtype: str
    expert_format: ExpertFormat

    @classmethod
    def of(cls, folder: Path, config: Config) -> Self:
        """Layers that a quantized checkpoint leaves plain are counted as quantized."""
        spec, values = describe_model(folder), ModelConfig.read(folder).values
        stored = values.get("dtype", values.get("torch_dtype", "bfloat16"))
        dtype = or_auto(config.dtype, "bfloat16" if stored == "bfloat16" else "float32")
        gated = down = None
        if described := values.get("quantization_config"):
            usual = check_quantization(described)
            gated, down = (usual._replace(group=usual.group or inputs) for inputs in (spec.width, spec.expert_width))
        return cls(
            spec,
            dtype,
            ExpertFormat(spec.width, spec.expert_width, gated, down, spec.moe.clamp, spec.moe.storage.has_biases),
        )

    @property
    def element_bytes(self) -> int:
        return 2 if self.dtype == "bfloat16" else 4

    @property
    def row_bytes(self) -> int:
        return self.spec.width * self.element_bytes

    @property
    def layer_elements(self) -> float:
        """What every token is multiplied with, for each layer with routed experts. The others' are shared out."""
        spec = self.spec
        return sum(layer.matrix_elements(spec.width) for layer in spec.layers) / spec.moe_layer_count

    @property
    def layer_bytes(self) -> float:
        """Of those. An FP8 checkpoint's are FP8 too, except for a latent attention's expansion."""
        spec, form, plain_bytes = self.spec, self.expert_format.gated, self.layer_elements * self.element_bytes
        if not (form and form.floats and form.bits == 8):
            return plain_bytes
        widened = sum(layer.mixer.unquantized_elements for layer in spec.layers) / spec.moe_layer_count
        return self.layer_elements * (1 + 4 / form.group) + widened * (self.element_bytes - 1)

    @property
    def head_elements(self) -> int:
        return self.spec.vocab_size * self.spec.width

    @property
    def dense_bytes(self) -> int:
        tables = self.head_elements * (1 if self.spec.tied_embeddings else 2)
        return round(self.spec.moe_layer_count * self.layer_bytes) + tables * self.element_bytes

    @property
    def expert_elements(self) -> int:
        return 3 * self.spec.width * self.spec.expert_width

    @property
    def expert_bytes(self) -> int:
        return sum(self.expert_format.part_bytes(self.element_bytes))

    @property
    def all_experts_bytes(self) -> int:
        return self.spec.moe_layer_count * self.spec.experts * self.expert_bytes

    @property
    def kv_bytes(self) -> int:
        """For one token in one layer."""
        return self.spec.layers[0].mixer.cache.elements * self.element_bytes

    def seen(self, context: float) -> float:
        """The tokens that one attends to, for each layer with routed experts."""
        return sum(layer.mixer.cache.tokens_seen(context) for layer in self.spec.layers) / self.spec.moe_layer_count
