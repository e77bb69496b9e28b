"""The sizes of a model that the estimates need, as far as its configs tell them."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Self

from moesaic.cluster.config.schema import Config
from moesaic.cluster.download.model_folder import fetch_config
from moesaic.cluster.layout.config_to_settings import choose_dtype
from moesaic.cluster.layout.speculation import speculation_method
from moesaic.protos.contracts.settings import ELEMENT_BYTES
from moesaic.workers.kernels.formats import Quantization
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.drafting import prediction_sizes
from moesaic.workers.models.kv_dtype import with_kv_dtype
from moesaic.workers.models.layers.layer import MixerSpec
from moesaic.workers.models.layers.mixers.latent_attention import LatentAttention
from moesaic.workers.models.layers.mixers.recurrent import RecurrentMixer
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.model import Foretold, describe_model, foretell_weights
from moesaic.workers.weight_sizes import WeightSizes


@dataclass(frozen=True)
class ModelSizes:
    """A model's spec, the estimated sizes of its weights, and the work of one layer.

    A step is timed as a number of equal MoE layers. So a figure for "a layer" is the total over all layers, dense ones
    included, divided by the number of MoE layers.
    """

    spec: ModelSpec
    weights: WeightSizes
    stored_dtype: str
    foretold: Foretold = field(compare=False, repr=False)

    @classmethod
    def of(cls, folder: Path, config: Config) -> Self:
        """Read a model's sizes from its folder, in the dtype that it has when some pool is on CPUs."""
        spec = with_kv_dtype(describe_model(folder), config.attention.kv_dtype)
        values = ModelConfig.read(folder).values
        stored_dtype = values.get("dtype", values.get("torch_dtype", "bfloat16"))
        foretold = foretell_weights(folder, spec)
        spec, weights = _with_drafting(config, spec, foretold, choose_dtype(config, stored_dtype, on_gpus=False))
        return cls(spec, weights, stored_dtype, foretold)

    def on_gpus(self, config: Config) -> Self:
        """The same sizes in the dtype that the model has when both pools are on GPUs."""
        dtype = choose_dtype(config, self.stored_dtype, on_gpus=True)
        if dtype == self.weights.dtype:
            return self
        return replace(self, weights=_with_drafting(config, self.spec, self.foretold, dtype)[1])

    @cached_property
    def quantization(self) -> Quantization | None:
        """The quantization that the routed experts have in most layers."""
        forms = [layer.expert_format.gated for layer in self.foretold.weights.moe_layers]
        return statistics.mode(forms) if forms else None

    @property
    def fp8(self) -> Quantization | None:
        """The form of its routed experts, if they are FP8."""
        form = self.quantization
        return form if form and form.is_fp8 else None

    @property
    def has_latent_attention(self) -> bool:
        return any(isinstance(mixer, LatentAttention) for mixer in self.spec.mixers)

    @property
    def heads_sharing_keys(self) -> int:
        return max(mixer.heads_sharing_keys for mixer in self.spec.mixers)

    @property
    def timed_layers(self) -> int:
        """The number of equal layers as which a step is timed."""
        return self.spec.moe_layer_count or self.spec.depth

    @cached_property
    def layer_elements(self) -> float:
        """The weights in a layer that every token is multiplied with."""
        return self.spec.matrix_elements / self.timed_layers

    @cached_property
    def layer_bytes(self) -> float:
        """The memory of `layer_elements`."""
        element_bytes = ELEMENT_BYTES[self.weights.dtype]
        in_layers = sum(layer.memory_bytes(element_bytes) for layer in self.foretold.weights.layers)
        # A memory part may hold much more than a step reads, such as UltraMem's shuffle.
        in_memories = element_bytes * sum(memory.matrix_elements(self.spec.width) for memory in self.spec.memories)
        return (in_layers + in_memories) / self.timed_layers

    @cached_property
    def attention_costs(self) -> Callable[[float], tuple[float, float]]:
        """The bytes of KV cache that a layer reads, and its arithmetic, for one token to attend to this many."""
        return cache(self._attention_costs)

    @cached_property
    def recurrence_costs(self) -> tuple[float, float]:
        """The same for the recurrent layers, whose costs do not depend on the context."""
        return self._mixer_costs([own for own in self.spec.mixers if isinstance(own, RecurrentMixer)], 0)

    def _attention_costs(self, context: float) -> tuple[float, float]:
        return self._mixer_costs([own for own in self.spec.mixers if not isinstance(own, RecurrentMixer)], context)

    def _mixer_costs(self, mixers: Sequence[MixerSpec], context: float) -> tuple[float, float]:
        costs = [mixer.costs(context, ELEMENT_BYTES[self.weights.dtype]) for mixer in mixers]
        read_bytes = sum(own.cache_bytes for own in costs)
        return read_bytes / self.timed_layers, sum(own.flops for own in costs) / self.timed_layers


def _with_drafting(config: Config, spec: ModelSpec, foretold: Foretold, dtype: str) -> tuple[ModelSpec, WeightSizes]:
    """With the cache and the weights that speculation needs."""
    drafting = None
    drafting_bytes = 0
    method = speculation_method(config)
    if method == "mtp":
        drafting, drafting_bytes = prediction_sizes(spec, foretold.weights, foretold.matrices, ELEMENT_BYTES[dtype])
    elif method == "draft" and config.speculation.draft_model:
        folder = fetch_config(config.speculation.draft_model)
        drafting = replace(describe_model(folder), keeps_every_token=True)
        drafting_bytes = WeightSizes.exact(drafting, foretell_weights(folder, drafting).weights, dtype).all_bytes
    weights = WeightSizes.exact(spec, foretold.weights, dtype)
    return replace(spec, drafting=drafting), replace(weights, drafting_bytes=drafting_bytes)
