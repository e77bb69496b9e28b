"""A model in Moesaic's terms: its dimensions, its parts and their names. A family fills these in."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import Clamp, Routing


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    truncates: bool
    amplitude: float  # of the cosines and sines
    latent_scale: float  # of a latent attention's scores


@dataclass(frozen=True)
class Rope:
    dim: int  # the part of a head that rotates
    theta: float
    yarn: Yarn | None = None


@dataclass(frozen=True)
class GroupedAttention:
    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    norms: Literal["none", "head", "whole"] = "none"  # of queries and keys, before RoPE
    clip: float = 0.0
    sinks: bool = False

    def __post_init__(self) -> None:
        if self.query_heads % self.kv_heads:
            raise CheckpointError(f"config.json's {self.query_heads} heads cannot share {self.kv_heads} KV heads")
        if self.head_dim % 2 or self.head_dim > 256:
            raise CheckpointError(f"heads of width {self.head_dim} are not supported: only even widths up to 256")

    @property
    def cached_elements(self) -> int:
        """For one token."""
        return 2 * self.kv_heads * self.head_dim

    @property
    def pair_flops(self) -> int:
        return 4 * self.query_heads * self.head_dim

    def matrix_elements(self, width: int) -> int:
        return 2 * (self.query_heads + self.kv_heads) * self.head_dim * width


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's. The cache holds one latent and one rotated key for a token, from which every head's follow."""

    query_heads: int
    query_rank: int  # 0 if queries come straight from the rows
    rank: int
    plain_dim: int  # of a head's query and key, beside the rotating part
    rotary_dim: int
    value_dim: int
    scale: float
    bias: bool
    interleaved: bool  # neighbouring elements rotate together

    def __post_init__(self) -> None:
        if self.rank % 2:
            raise CheckpointError(f"a kv_lora_rank of {self.rank} is not supported: only even ones")

    @property
    def cached_elements(self) -> int:
        return self.rank + self.rotary_dim

    @property
    def pair_flops(self) -> int:
        return 2 * self.query_heads * (2 * self.rank + self.rotary_dim)

    def matrix_elements(self, width: int) -> int:
        queries = self.query_heads * (self.plain_dim + self.rotary_dim) * (self.query_rank or width)
        by_head = self.rank * (self.plain_dim + self.value_dim) + self.value_dim * width
        return (self.query_rank + self.cached_elements) * width + queries + self.query_heads * by_head


@dataclass(frozen=True)
class Names:
    """Of modules within a layer. Where there are several, the first is the published one, and transformers' follows."""

    moe: tuple[str, ...] = ("mlp",)
    gate: tuple[str, ...] = ("gate",)  # this and the rest are within `moe`
    expert: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # within experts.N, if each is stored by itself
    fused: tuple[tuple[str, str], ...] = (("experts.gate_up_proj", "experts.down_proj"),)  # if they are stacked
    interleaved: bool = False  # the stacks alternate gate and up, have biases, and are transposed unless quantized
    shared: tuple[str, ...] = ()  # within the layer: gate, up and down, or the first two as one
    shared_gate: str = ""
    # What a checkpoint may hold though it is not read. Stored files are named by a spec's repr, so it omits these.
    unused: tuple[str, ...] = field(default=(), repr=False)  # regular expressions for tensors' whole names
    prediction_marker: str = field(default="", repr=False)  # a module that only a layer for further tokens has


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    max_positions: int
    width: int
    depth: int
    norm_eps: float
    tied_embeddings: bool
    attention: GroupedAttention | LatentAttention
    rope: Rope
    experts: int
    expert_width: int
    routing: Routing
    names: Names = Names()
    gate_bias: bool = False
    clamp: Clamp | None = None
    shared_width: int = 0  # of the expert that every token uses
    dense_layers: tuple[int, ...] = ()  # that have one such expert, and no routed ones
    dense_width: int = 0
    windowed_layers: tuple[int, ...] = ()
    window: int = 0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0

    def __post_init__(self) -> None:
        routing, head_dim = self.routing, getattr(self.attention, "head_dim", math.inf)
        if self.experts % routing.groups or routing.top_groups > routing.groups:
            raise CheckpointError(
                f"config.json picks {routing.top_groups} of {routing.groups} groups, from {self.experts} experts"
            )
        if routing.top_k > (eligible := self.experts // routing.groups * routing.top_groups):
            raise CheckpointError(f"config.json routes each token to {routing.top_k} of {eligible} experts")
        if not self.routed_layers:
            raise CheckpointError("config.json describes a dense model: no layer has routed experts")
        if self.rope.dim % 2 or not 0 < self.rope.dim <= head_dim:
            raise CheckpointError(f"config.json rotates {self.rope.dim} elements of a head, which is not supported")

    @cached_property
    def routed_layers(self) -> list[int]:
        return [layer for layer in range(self.depth) if layer not in self.dense_layers]

    @property
    def moe_layer_count(self) -> int:
        """With routed experts. The seam, the placement and the tiers count only these."""
        return len(self.routed_layers)

    @property
    def top_k(self) -> int:
        return self.routing.top_k

    @property
    def freed_window(self) -> int:
        """The window, if its layers have blocks of their own, which they free as it moves on. The two kinds of block
        come from one pool, so that takes about as many layers with a window as without.
        """
        windowed = len(self.windowed_layers)
        return self.window if windowed and abs(2 * windowed - self.depth) <= 1 < self.depth else 0

    @property
    def block_layers(self) -> int:
        """How many layers one block of the KV cache is for."""
        return -(-self.depth // 2) if self.freed_window else self.depth

    def expert_modules(self, layer: int, expert: int) -> tuple[str, ...]:
        """Its gate, up and down matrices' names, in a checkpoint that stores each by itself. `layer` counts all."""
        return tuple(f"model.layers.{layer}.{self.names.moe[0]}.experts.{expert}.{name}" for name in self.names.expert)
