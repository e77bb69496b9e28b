"""The sizes of a model that the estimates need, as far as its config.json tells them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Self

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.protos.contracts.settings import ELEMENT_BYTES
from moesaic.workers.models.checkpoint.find_matrix import check_quantization
from moesaic.workers.models.families.hf_config import ModelConfig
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

    @cached_property
    def layer_elements(self) -> float:
        """The weights in a layer that every token is multiplied with."""
        return sum(layer.matrix_elements(self.spec.width) for layer in self.spec.layers) / self.spec.moe_layer_count

    @property
    def layer_bytes(self) -> float:
        """The memory of `layer_elements`."""
        return (self.weights.dense_bytes - embedding_bytes(self.spec, self.weights.dtype)) / self.spec.moe_layer_count

    @cached_property
    def attention_costs(self) -> Callable[[float], tuple[float, float]]:
        """The bytes of KV cache that a layer reads, and its arithmetic, for one token to attend to this many."""
        return cache(self._attention_costs)

    def _attention_costs(self, context: float) -> tuple[float, float]:
        seen = [(layer.mixer, layer.mixer.cache.tokens_seen(context)) for layer in self.spec.layers]
        read_bytes = sum(tokens * mixer.cache.elements for mixer, tokens in seen) * ELEMENT_BYTES[self.weights.dtype]
        flops = sum(tokens * mixer.pair_flops for mixer, tokens in seen)
        return read_bytes / self.spec.moe_layer_count, flops / self.spec.moe_layer_count
