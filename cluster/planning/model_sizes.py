"""The sizes of a model that the estimates need, as far as its config.json tells them."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.protos.contracts.settings import ELEMENT_BYTES
from moesaic.workers.models.checkpoint.find_matrix import check_quantization
from moesaic.workers.models.families.hf_config import ModelConfig
from moesaic.workers.models.layers.layer import MixerSpec
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.model import describe_model
from moesaic.workers.weight_sizes import WeightSizes, embedding_bytes


@dataclass(frozen=True)
class ModelSizes:
    """A model's spec, the estimated sizes of its weights, and the work of one layer.

    A step is timed as a number of equal MoE layers. So a figure for "a layer" is the total over all layers, dense ones
    included, divided by the number of MoE layers.
    """

    spec: ModelSpec
    weights: WeightSizes

    @classmethod
    def of(cls, folder: Path, config: Config) -> Self:
        spec = describe_model(folder)
        values = ModelConfig.read(folder).values
        stored_dtype = values.get("dtype", values.get("torch_dtype", "bfloat16"))
        dtype = or_auto(config.dtype, "bfloat16" if stored_dtype == "bfloat16" else "float32")
        described = values.get("quantization_config")
        return cls(spec, WeightSizes.estimate(spec, dtype, check_quantization(described) if described else None))

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.weights.dtype]

    @cached_property
    def layer_elements(self) -> float:
        """The weights in a layer that every token is multiplied with."""
        return sum(layer.matrix_elements(self.spec.width) for layer in self.spec.layers) / self.spec.moe_layer_count

    @property
    def layer_bytes(self) -> float:
        """The memory of `layer_elements`."""
        return (self.weights.dense_bytes - embedding_bytes(self.spec, self.weights.dtype)) / self.spec.moe_layer_count

    @property
    def head_elements(self) -> int:
        return self.spec.vocab_size * self.spec.width

    @property
    def expert_elements(self) -> int:
        return 3 * self.spec.width * self.spec.expert_width

    @property
    def expert_bytes(self) -> int:
        return max(self.weights.expert_bytes)

    @property
    def all_experts_bytes(self) -> int:
        return self.weights.all_experts_bytes(self.spec)

    def kv_read_bytes(self, context: float) -> float:
        """The KV cache that a layer reads for a sequence with this many tokens."""
        elements = sum(count * mixer.cache.tokens_seen(context) * mixer.cache.elements for mixer, count in self._mixers)
        return elements * self.element_bytes / self.spec.moe_layer_count

    def attention_flops(self, context: float) -> float:
        """The arithmetic in a layer for one token to attend to this many."""
        flops = sum(count * mixer.cache.tokens_seen(context) * mixer.pair_flops for mixer, count in self._mixers)
        return flops / self.spec.moe_layer_count

    @cached_property
    def _mixers(self) -> list[tuple[MixerSpec, int]]:
        """Each distinct mixer, with the number of layers that have it."""
        return list(Counter(layer.mixer for layer in self.spec.layers).items())
