"""A model in Moesaic's terms: its dimensions, and where each of its weights lies. A family fills these in."""

from dataclasses import dataclass

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint import Extent


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    max_positions: int
    width: int
    layers: int
    query_heads: int
    kv_heads: int
    head_dim: int
    experts: int
    top_k: int
    expert_width: int
    shared_width: int  # of the expert that every token uses, or 0
    rope_theta: float
    norm_eps: float
    attention_scale: float
    attention_bias: bool
    embedding_scale: float
    residual_scale: float
    logit_divisor: float
    tied_embeddings: bool

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise CheckpointError(f"config.json routes each token to {self.top_k} of {self.experts} experts")
        if self.query_heads % self.kv_heads:
            raise CheckpointError(f"config.json's {self.query_heads} heads cannot share {self.kv_heads} KV heads")
        if self.head_dim % 2 or self.head_dim > 256:
            raise CheckpointError(f"heads of width {self.head_dim} are not supported: only even widths up to 256")


@dataclass(frozen=True)
class Projection:
    """A matrix made by stacking `weights`, and its bias, if any, made likewise."""

    weights: tuple[Extent, ...]
    biases: tuple[Extent, ...] = ()


@dataclass(frozen=True)
class ExpertWeights:
    gate: Extent
    up: Extent
    down: Extent


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Extent
    qkv: Projection
    attention_output: Projection
    expert_norm: Extent
    gate: Projection
    experts: tuple[ExpertWeights, ...]
    shared: ExpertWeights | None


@dataclass(frozen=True)
class ModelWeights:
    embedding: Extent
    layers: tuple[LayerWeights, ...]
    final_norm: Extent
    head: Extent  # equal to `embedding` when they are tied

    @property
    def dense_elements(self) -> int:
        """The size of the matrices that are not routed experts."""
        projections = [p for layer in self.layers for p in (layer.qkv, layer.attention_output, layer.gate)]
        extents = {self.embedding, self.head, *(extent for p in projections for extent in p.weights)}
        shared = sum(3 * layer.shared.down.elements for layer in self.layers if layer.shared)
        return shared + sum(extent.elements for extent in extents)
