"""A whole model: its embedding, its layers and its head."""

from dataclasses import dataclass
from functools import cached_property

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint.expert_storage import PlainExperts
from moesaic.workers.models.checkpoint.find_matrix import Matrices
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.stored_formats import Weight
from moesaic.workers.models.checkpoint.weight_map import Projection
from moesaic.workers.models.layers.cache_spec import CacheLayout
from moesaic.workers.models.layers.layer import LayerSpec, LayerWeights
from moesaic.workers.models.layers.moe import Moe, MoeWeights


@dataclass(frozen=True)
class ModelWeights:
    """Where all of a model's weights lie in a checkpoint."""

    embedding: Extent
    layers: tuple[LayerWeights, ...]
    final_norm: Extent
    head: Weight  # equal to `embedding` when they are tied

    @cached_property
    def moe_layers(self) -> list[MoeWeights]:
        return [layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, MoeWeights)]

    def dense_bytes(self, element_bytes: int) -> int:
        """The memory of the matrices that are not routed experts."""
        tables = sum(Projection((table,)).memory_bytes(element_bytes) for table in {self.embedding, self.head})
        parts = [part for layer in self.layers for part in (layer.mixer, layer.feed_forward)]
        return tables + sum(part.memory_bytes(element_bytes) for part in parts)


@dataclass(frozen=True)
class ModelSpec:
    """A model as its config.json describes it. Each family builds one."""

    vocab_size: int
    max_positions: int
    width: int
    tied_embeddings: bool
    layers: tuple[LayerSpec, ...]
    embedding_scale: float = 1.0
    logit_divisor: float = 1.0
    unused_tensors: tuple[str, ...] = ()  # regular expressions for names that a checkpoint may hold to no effect
    prediction_module: str = ""  # marks a layer past the last, which predicts further tokens and is not read

    def __post_init__(self) -> None:
        if not self.routed_layers:
            raise CheckpointError("config.json describes a dense model: no layer has routed experts")

    @property
    def depth(self) -> int:
        return len(self.layers)

    @cached_property
    def cache(self) -> CacheLayout:
        return CacheLayout.of([layer.mixer.cache for layer in self.layers])

    @cached_property
    def routed_layers(self) -> list[int]:
        """The indices of the MoE layers. The placement, the links and the tiers number only those, from 0."""
        return [index for index, layer in enumerate(self.layers) if isinstance(layer.feed_forward, Moe)]

    @property
    def moe_layer_count(self) -> int:
        return len(self.routed_layers)

    @cached_property
    def moe(self) -> Moe:
        """The feed-forward part of the MoE layers, which is the same in all of them."""
        [moe] = {layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, Moe)}
        return moe

    @property
    def experts(self) -> int:
        return self.moe.experts

    @property
    def expert_width(self) -> int:
        return self.moe.expert_width

    @property
    def top_k(self) -> int:
        return self.moe.routing.top_k

    def expert_modules(self, layer: int, expert: int) -> tuple[str, ...]:
        """The names of an expert's three matrices, where each is stored by itself. `layer` counts all layers."""
        assert isinstance(self.moe.storage, PlainExperts)
        return self.moe.storage.modules(f"model.layers.{layer}.{self.moe.modules[0]}", expert)

    def locate(self, matrices: Matrices) -> ModelWeights:
        """Find every weight in the checkpoint, and check its shape."""
        checkpoint = matrices.checkpoint
        embedding = checkpoint.tensor("model.embed_tokens.weight", self.vocab_size, self.width)
        if "lm_head" in matrices:
            head = matrices.find("lm_head", self.vocab_size, self.width)
        elif self.tied_embeddings:
            head = embedding
        else:
            raise CheckpointError(
                "the checkpoint has no lm_head.weight, and config.json does not tie it to the embeddings"
            )
        layers = tuple(
            layer.locate(LayerTensors(matrices, index, self.width)) for index, layer in enumerate(self.layers)
        )
        return ModelWeights(embedding, layers, checkpoint.tensor("model.norm.weight", self.width), head)
