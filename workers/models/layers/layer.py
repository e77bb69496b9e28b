"""One layer, and what it asks of each kind of mixer and feed-forward part."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar

from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.layers.cache_spec import CacheSpec
from moesaic.workers.models.layers.pauses import Pause
from moesaic.workers.models.layers.rope import Rope

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.kernels.interface import Kernels, Matrix, Paging
    from moesaic.workers.models.layers.experts_interface import Experts
    from moesaic.workers.models.layers.loader import Loader

# It returns the results to add to the residual stream, in order.
FeedForwardPass: TypeAlias = Generator[Pause, None, list["Tensor"]]
_Part_co = TypeVar("_Part_co", covariant=True)


class PartWeights(Protocol[_Part_co]):
    """Where the weights of a mixer or of a feed-forward part lie in a checkpoint."""

    def memory_bytes(self, element_bytes: int) -> int:
        """Without routed experts."""

    def load(self, loader: Loader) -> _Part_co: ...


class MixerSpec(Protocol):
    """The part of a layer that mixes information between tokens, such as a kind of attention."""

    @property
    def rope(self) -> Rope: ...

    @property
    def cache(self) -> CacheSpec: ...

    @property
    def pair_flops(self) -> int:
        """The arithmetic for one token to attend to one other."""

    @property
    def unquantized_elements(self) -> int:
        """The part of `matrix_elements` that is held in the model's dtype even if the checkpoint quantizes it."""

    def matrix_elements(self, width: int) -> int:
        """The weights that every token is multiplied with."""

    def block_shape(self, kernels: Kernels) -> tuple[int, ...]:
        """The shape of one block of this layer's cache, as the kernel set lays it out."""

    def locate(self, tensors: LayerTensors) -> PartWeights[Mixer]: ...


class Mixer(Protocol):
    """A loaded mixer."""

    output: Matrix  # from the result of `mix` back to the model's width

    def mix(self, rows: Tensor, paging: Paging, cache: Tensor) -> Tensor:
        """Add the rows to this layer's `cache`, and attend to it."""


class FeedForwardSpec(Protocol):
    """The part of a layer that works on each token alone: a dense MLP, or a mixture of experts."""

    def matrix_elements(self, width: int) -> int:
        """The weights that every token is multiplied with, so not the routed experts."""

    def locate(self, tensors: LayerTensors) -> PartWeights[FeedForward]: ...


class FeedForward(Protocol):
    """A loaded feed-forward part."""

    def forward(self, rows: Tensor, experts: Experts, moe_index: int) -> FeedForwardPass:
        """`moe_index` is the number of MoE layers before this layer."""


@dataclass(frozen=True)
class PreNorm:
    """The residual rule `x += scale * part(rms_norm(x))`, for the mixer and then for the feed-forward part."""

    eps: float
    scale: float = 1.0


@dataclass(frozen=True)
class LayerSpec:
    """One layer, as config.json describes it."""

    mixer: MixerSpec
    feed_forward: FeedForwardSpec
    residual: PreNorm

    def matrix_elements(self, width: int) -> int:
        return self.mixer.matrix_elements(width) + self.feed_forward.matrix_elements(width)

    def locate(self, tensors: LayerTensors) -> LayerWeights:
        return LayerWeights(
            residual=self.residual,
            mixer_norm=tensors.tensor("input_layernorm.weight", tensors.width),
            feed_forward_norm=tensors.tensor("post_attention_layernorm.weight", tensors.width),
            mixer=self.mixer.locate(tensors),
            feed_forward=self.feed_forward.locate(tensors),
        )


@dataclass(frozen=True)
class LayerWeights:
    """Where one layer's weights lie in a checkpoint."""

    residual: PreNorm
    mixer_norm: Extent
    mixer: PartWeights[Mixer]
    feed_forward_norm: Extent
    feed_forward: PartWeights[FeedForward]


class ResidualStream:
    """A pass's residual stream. A result is added lazily, since one kernel both adds it and takes the next norm."""

    def __init__(self, kernels: Kernels, zeros: Tensor, embedded: Tensor, scale: float) -> None:
        self._kernels = kernels
        self._residual = zeros
        self.add(embedded, scale)

    def add(self, result: Tensor, scale: float) -> None:
        """Exactly one `normalized` must follow."""
        self._pending = result, scale

    def normalized(self, weight: Tensor, eps: float) -> Tensor:
        return self._kernels.add_norm(self._residual, *self._pending, weight, eps)

    def keep(self, tokens: Tensor) -> None:
        self._residual = self._residual[tokens]


class Layer:
    """A loaded layer."""

    def __init__(self, weights: LayerWeights, loader: Loader, moe_index: int) -> None:
        self._kernels = loader.kernels
        self._rule = weights.residual
        self._moe_index = moe_index
        self._mixer_norm = loader.vector(weights.mixer_norm)
        self._mixer = weights.mixer.load(loader)
        self._feed_forward_norm = loader.vector(weights.feed_forward_norm)
        self._feed_forward = weights.feed_forward.load(loader)

    def forward(
        self, stream: ResidualStream, paging: Paging, cache: Tensor, experts: Experts, kept: Tensor | None
    ) -> Generator[Pause, None, None]:
        """With `kept`, only those tokens go on after the mixer."""
        rule = self._rule
        rows = self._mixer.mix(stream.normalized(self._mixer_norm, rule.eps), paging, cache)
        if kept is not None:
            rows = rows[kept]
            stream.keep(kept)
        stream.add(self._kernels.linear(rows, self._mixer.output), rule.scale)

        rows = stream.normalized(self._feed_forward_norm, rule.eps)
        *earlier, last = yield from self._feed_forward.forward(rows, experts, self._moe_index)
        for result in earlier:
            stream.add(result, rule.scale)
            stream.normalized(self._feed_forward_norm, rule.eps)  # only for its addition
        stream.add(last, rule.scale)
