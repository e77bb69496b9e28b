"""A whole model: its embedding, its layers and its head."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint.expert_storage import PlainExperts
from moesaic.workers.models.checkpoint.find_matrix import Matrices
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.stored_formats import Weight
from moesaic.workers.models.checkpoint.weight_map import Projection
from moesaic.workers.models.layers.cache_spec import CacheLayout, CacheSpec
from moesaic.workers.models.layers.layer import LayerSpec, LayerWeights, MixerSpec, PartWeights, StreamEnds
from moesaic.workers.models.layers.memory import MemorySpec, MemoryWeights
from moesaic.workers.models.layers.moe import Moe, MoeWeights
from moesaic.workers.models.layers.rope import Rope
from moesaic.workers.models.services.tables_interface import TableSpec, TableWeights


class TensorNames(NamedTuple):
    """What a checkpoint calls the parts around its layers."""

    root: str = "model."  # of the layers, the embedding and the final norm
    embedding: str = "embed_tokens"
    head: str = "lm_head"
    layers: str = "layers"
    marker: str = ""  # a tensor that shows this form, if its embedding's name is also another's


class Prediction(NamedTuple):
    """A layer past the last, which predicts the token after the next (MTP), and the names of its parts.

    Its input is `joining([embedding_norm(next token), row_norm(final row)])`. It shares the embedding and the head.
    """

    layer: LayerSpec  # whose residual rule names its final norm
    prefix: str  # of the parts around the layer
    layer_prefix: str
    embedding_norm: str
    row_norm: str
    joining: str


class Vision(NamedTuple):
    """How a model takes images. Its vision tower makes rows, which replace the embeddings of placeholders."""

    tensors: str  # a regular expression for the tower's tensors, whose one group is a tensor's name within the tower
    token_id: int  # of the placeholder
    tile_tokens: int = 0  # if it cuts an image into tiles, and else the image's tokens form a grid
    axes: tuple[int, ...] = ()  # of a grid: whether each of RoPE's pairs goes by its start (0), a row (1) or a column
    deep_layers: int = 0  # after each of so many first layers, a further row is added to each of an image's tokens

    def name_in_tower(self, name: str) -> str | None:
        match = re.fullmatch(self.tensors, name)
        return match[1] if match else None


@dataclass(frozen=True)
class ModelWeights:
    """Where all of a model's weights lie in a checkpoint."""

    embedding: Extent
    layers: tuple[LayerWeights, ...]
    ends: PartWeights[StreamEnds]
    head: Weight  # equal to `embedding` when they are tied
    names: TensorNames
    memories: tuple[MemoryWeights, ...] = ()

    @cached_property
    def memory_tables(self) -> list[TableWeights]:
        """In the order of `ModelSpec.memory_tables`."""
        return list({table.spec: table for memory in self.memories for table in memory.tables}.values())

    @cached_property
    def moe_layers(self) -> list[MoeWeights]:
        return [layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, MoeWeights)]

    def dense_bytes(self, element_bytes: int) -> int:
        """The memory of the matrices that are not routed experts or memory tables."""
        tables = sum(Projection((table,)).memory_bytes(element_bytes) for table in {self.embedding, self.head})
        layers = sum(own.memory_bytes(element_bytes) for own in self.layers)
        memories = sum(own.memory_bytes(element_bytes) for own in self.memories)
        return tables + layers + memories + self.ends.memory_bytes(element_bytes)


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
    logit_cap: float = 0.0  # if given, logits become cap * tanh(logits / cap)
    unused_tensors: tuple[str, ...] = ()  # regular expressions for names that a checkpoint may hold to no effect
    prediction: Prediction | None = None  # as its family has it. A checkpoint may leave it out.
    keeps_every_token: bool = False  # in the cache, even in layers with a window
    drafting: "ModelSpec | None" = None  # for reckoning memory: the model whose cache lies in the first pool too
    names: tuple[TensorNames, ...] = (TensorNames(),)  # the first is the published form
    vision: Vision | None = None
    memories: tuple[MemorySpec, ...] = ()

    def __post_init__(self) -> None:
        if not any(isinstance(own, CacheSpec) for mixer in self.mixers for own in mixer.caches):
            raise CheckpointError("config.json describes a model without any attention layer, which is not supported")

    @cached_property
    def mixers(self) -> list[MixerSpec]:
        return [layer.mixer for layer in self.layers if layer.mixer]

    @cached_property
    def memory_tables(self) -> list[TableSpec]:
        """The tables, each listed once however many memory parts share it."""
        return list(dict.fromkeys(table for memory in self.memories for table in memory.tables))

    @cached_property
    def memory_caches(self) -> list[CacheSpec]:
        """The caches of the memory parts. `CacheLayout` counts each as one more layer after the last."""
        return [cache for memory in self.memories for cache in memory.caches]

    @cached_property
    def matrix_elements(self) -> int:
        """The weights that every token is multiplied with, so not the head, the routed experts or the tables."""
        in_layers = sum(layer.matrix_elements(self.width) for layer in self.layers)
        return in_layers + sum(memory.matrix_elements(self.width) for memory in self.memories)

    @cached_property
    def ropes(self) -> set[Rope]:
        return {rope for mixer in self.mixers for rope in mixer.ropes}

    @property
    def separable_heads(self) -> int:
        """A decode step can be split by heads among any number of workers that divides this."""
        return math.gcd(*(mixer.separable_heads for mixer in self.mixers)) or 1

    @property
    def depth(self) -> int:
        return len(self.layers)

    @cached_property
    def cache(self) -> CacheLayout:
        caches = [layer.mixer.caches if layer.mixer else () for layer in self.layers]
        layout = CacheLayout.of([*caches, *((own,) for own in self.memory_caches)], self.keeps_every_token)
        layout = replace(layout, has_lags=bool(self.vision and self.vision.axes))
        first, *others = layout.pools
        return replace(layout, pools=(first + self.drafting.cache.pools[0], *others)) if self.drafting else layout

    @cached_property
    def routed_layers(self) -> list[int]:
        """The indices of the MoE layers. The placement, the links and the tiers number only those, from 0."""
        return [index for index, layer in enumerate(self.layers) if isinstance(layer.feed_forward, Moe)]

    @property
    def moe_layer_count(self) -> int:
        return len(self.routed_layers)

    @cached_property
    def moe(self) -> Moe:
        """The feed-forward part of the first MoE layer. Those of the others differ at most in their gates."""
        return next(layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, Moe))

    @property
    def experts(self) -> int:
        """The routed experts in each MoE layer. This and the next two are 0 for a dense model."""
        return self.moe.experts if self.routed_layers else 0

    @property
    def expert_width(self) -> int:
        return self.moe.expert_width if self.routed_layers else 0

    @property
    def top_k(self) -> int:
        return self.moe.routing.top_k if self.routed_layers else 0

    @property
    def expert_row_width(self) -> int:
        """The width of the rows that go to the routed experts, and of their outputs."""
        return self.moe.latent_width if self.routed_layers and self.moe.latent_width else self.width

    def expert_modules(self, layer: int, expert: int) -> tuple[str, ...]:
        """The names of an expert's three matrices, where each is stored by itself. `layer` counts all layers."""
        assert isinstance(self.moe.storage, PlainExperts)
        return self.moe.storage.modules(f"model.layers.{layer}.{self.moe.modules[0]}", expert)

    def locate(self, matrices: Matrices) -> ModelWeights:
        """Find every weight in the checkpoint, and check its shape."""
        checkpoint = matrices.checkpoint
        present = (own for own in self.names if (own.marker or f"{own.root}{own.embedding}.weight") in checkpoint)
        names = next(present, self.names[0])
        embedding = checkpoint.tensor(f"{names.root}{names.embedding}.weight", self.vocab_size, self.width)
        if names.head in matrices:
            head = matrices.find(names.head, self.vocab_size, self.width)
        elif self.tied_embeddings:
            head = embedding
        else:
            raise CheckpointError(
                f"the checkpoint has no {names.head}.weight, and config.json does not tie it to the embeddings"
            )
        layers = tuple(
            layer.locate(LayerTensors(matrices, f"{names.root}{names.layers}.{index}.", self.width))
            for index, layer in enumerate(self.layers)
        )
        beside = LayerTensors(matrices, names.root, self.width)
        ends = self.layers[-1].residual.locate_ends(beside)
        memories = tuple(memory.locate(beside) for memory in self.memories)
        return ModelWeights(embedding, layers, ends, head, names, memories)
