"""The memory that a model's weights take: exact for a checkpoint, or estimated from config.json alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from moesaic.protos.contracts.settings import ELEMENT_BYTES
from moesaic.workers.kernels.formats import ExpertFormat, Quantization
from moesaic.workers.models.layers.model_spec import ModelSpec, ModelWeights


@dataclass(frozen=True)
class WeightSizes:
    """The sizes of a model's weights once they are loaded, without the padding that a kernel set may add."""

    dtype: str
    dense_bytes: int  # all matrices that are not routed experts
    expert_bytes: tuple[int, ...]  # one expert of each MoE layer
    all_experts_bytes: int

    @classmethod
    def exact(cls, spec: ModelSpec, weights: ModelWeights, dtype: str) -> Self:
        element_bytes = ELEMENT_BYTES[dtype]
        expert_bytes = tuple(sum(layer.expert_format.part_bytes(element_bytes)) for layer in weights.moe_layers)
        return cls(dtype, weights.dense_bytes(element_bytes), expert_bytes, sum(expert_bytes) * spec.experts)

    @classmethod
    def estimate(cls, spec: ModelSpec, dtype: str, quantization: Quantization | None) -> Self:
        """Layers that a quantized checkpoint leaves unquantized are counted as quantized."""
        element_bytes = ELEMENT_BYTES[dtype]
        gated = down = None
        if quantization:  # a group of 0 means a whole row
            gated = quantization._replace(group=quantization.group or spec.width)
            down = quantization._replace(group=quantization.group or spec.expert_width)
        form = ExpertFormat(
            spec.width, spec.expert_width, gated, down, spec.moe.activation, spec.moe.storage.has_biases
        )

        elements = sum(layer.matrix_elements(spec.width) for layer in spec.layers)
        layers_bytes = elements * element_bytes
        if gated and gated.floats and gated.bits == 8:  # only FP8 checkpoints keep their dense matrices quantized
            unquantized = sum(mixer.unquantized_elements for mixer in spec.mixers)
            scales_bytes = round(4 * elements / gated.group)
            layers_bytes = elements - unquantized + scales_bytes + unquantized * element_bytes
        expert_bytes = (sum(form.part_bytes(element_bytes)),) * spec.moe_layer_count
        return cls(dtype, layers_bytes + embedding_bytes(spec, dtype), expert_bytes, sum(expert_bytes) * spec.experts)

    def bytes_of(self, experts: Iterable[tuple[int, int]]) -> int:
        """The size of these (layer, expert) pairs together."""
        return sum(self.expert_bytes[layer] for layer, _ in experts)


def embedding_bytes(spec: ModelSpec, dtype: str) -> int:
    """The size of the embedding and the head, if neither is quantized."""
    matrices = 1 if spec.tied_embeddings else 2
    return matrices * spec.vocab_size * spec.width * ELEMENT_BYTES[dtype]
