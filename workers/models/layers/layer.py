"""One layer, and what it asks of each kind of mixer, feed-forward part and residual rule."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.layers.cache_spec import AnyCache
from moesaic.workers.models.layers.memory import Stage
from moesaic.workers.models.layers.norm import Norm
from moesaic.workers.models.layers.rope import Rope
from moesaic.workers.models.services.pauses import Pause

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.kernels.interface import Kernels, Matrix, Paging
    from moesaic.workers.models.layers.loader import Loader
    from moesaic.workers.models.services.experts_interface import Experts

# It returns the results to add to the residual stream, in order: any shared expert's, and then the routed experts'.
FeedForwardPass: TypeAlias = Generator[Pause, None, list["Tensor"]]
# It runs the memory parts of a stage, with `Here.rows` and `Here.results`.
Visit: TypeAlias = Callable[[Stage, "Tensor | None", "list[Tensor] | None"], Iterable[Pause]]
_Part_co = TypeVar("_Part_co", covariant=True)


class PartWeights(Protocol[_Part_co]):
    """Where the weights of one part of a model lie in a checkpoint."""

    def memory_bytes(self, element_bytes: int) -> int:
        """The memory of its matrices, without routed experts."""

    def load(self, loader: Loader) -> _Part_co: ...


class Costs(NamedTuple):
    """What a mixer does for one token, apart from multiplying by its matrices."""

    cache_bytes: float  # read or written. The tokens of one prompt share these.
    flops: float


class MixerSpec(Protocol):
    """The part of a layer that mixes information between tokens, such as a kind of attention."""

    @property
    def ropes(self) -> tuple[Rope, ...]: ...

    @property
    def caches(self) -> tuple[AnyCache, ...]: ...

    @property
    def heads_sharing_keys(self) -> int:
        """The query heads that read the same keys. Of a token that decodes, only those can share a tile."""

    @property
    def separable_heads(self) -> int:
        """The most equal parts that its heads split into as a `SeparableMixer`, or 0 if splitting gains nothing."""

    @property
    def token_bytes(self) -> int:
        """Roughly the memory of the results that exist at once for each token of a step."""

    def matrix_elements(self, width: int) -> int:
        """The weights that every token is multiplied with."""

    def costs(self, context: float, element_bytes: int) -> Costs:
        """The costs of one token that follows `context` others."""

    def block_shapes(self, kernels: Kernels) -> Sequence[tuple[int, ...]]:
        """The shape of one block of each of its caches, as the kernel set lays it out unless it is int8."""

    def locate(self, tensors: LayerTensors) -> PartWeights[Mixer]: ...


class Cache(NamedTuple):
    """One of a mixer's caches, as a pass sees it."""

    paging: Paging
    memory: Tensor  # [blocks, ...]


class TokenMixer(Protocol):
    """Anything through which a token depends on earlier ones: a layer's mixer, or a piece of a memory part."""

    def mix(self, rows: Tensor, caches: Sequence[Cache]) -> Tensor:
        """Add the rows to its caches, and give each token what it takes from the earlier ones."""


class Mixer(TokenMixer, Protocol):
    """A loaded mixer."""

    output: Matrix  # from the result of `mix` back to the model's width


AttendPart: TypeAlias = Callable[[int, int], "Tensor"]  # from a part's index and the number of parts to its rows


class SeparableMixer(Mixer, Protocol):
    """A mixer in two halves. Between them its heads attend in parts, whose rows side by side are those of the whole."""

    def open_heads(self, rows: Tensor, caches: Sequence[Cache]) -> AttendPart:
        """Add the rows to the caches."""

    def close_heads(self, rows: Tensor, attended: Tensor) -> Tensor:
        """The result of `mix`."""


Mixing: TypeAlias = Callable[[Mixer, "Tensor", Sequence[Cache]], "Tensor"]  # what is called in place of `Mixer.mix`


class FeedForwardSpec(Protocol):
    """The part of a layer that works on each token alone: a dense MLP, or a mixture of experts."""

    def matrix_elements(self, width: int) -> int:
        """The weights that every token is multiplied with, so not the routed experts."""

    def locate(self, tensors: LayerTensors) -> PartWeights[FeedForward]: ...


class FeedForwardRows(NamedTuple):
    """The inputs of a feed-forward part's pieces. Under most residual rules, all are one tensor."""

    dense: Tensor
    gate: Tensor
    experts: Tensor


class FeedForward(Protocol):
    """A loaded feed-forward part."""

    def forward(self, rows: FeedForwardRows, token_ids: Tensor, experts: Experts, moe_index: int) -> FeedForwardPass:
        """`moe_index` is the number of MoE layers before this layer."""


class Stream(Protocol):
    """A pass's residual stream. Each kind of rule knows the rest of its own."""

    def keep(self, tokens: Tensor) -> None:
        """Drop all other tokens. It is called between `before_mixer` and `after_mixer`."""


class Residual(Protocol):
    """One layer's loaded residual rule."""

    def before_mixer(self, stream: Any) -> Tensor: ...

    def after_mixer(self, stream: Any, result: Tensor) -> None: ...

    def before_feed_forward(self, stream: Any) -> FeedForwardRows: ...

    def after_feed_forward(self, stream: Any, results: list[Tensor]) -> None: ...


class StreamEnds(Protocol):
    """What a residual rule does before a model's first layer and after its last."""

    def open(self, zeros: Tensor, embedded: Tensor, scale: float) -> Stream:
        """`zeros` has the shape of `embedded`, and may be written to."""

    def close(self, stream: Any) -> Tensor:
        """The final rows."""


class ResidualWeights(PartWeights[Residual], Protocol):
    """Where the weights of one layer's residual rule lie."""

    @property
    def gate_and_expert_norms(self) -> tuple[Norm, Norm] | None:
        """The norms that `FeedForwardRows.gate` and `FeedForwardRows.experts` have last gone through, if any."""


class ResidualRule(Protocol):
    """How a layer's parts read the residual stream, and how their results join it. A model has one kind."""

    def matrix_elements(self, width: int) -> int:
        """The weights that every token is multiplied with."""

    def token_bytes(self, width: int) -> int:
        """Roughly the memory that it takes for each token of a step, beyond that of one stream."""

    def locate(self, tensors: LayerTensors) -> ResidualWeights: ...

    def locate_ends(self, tensors: LayerTensors) -> PartWeights[StreamEnds]:
        """`tensors` are those beside the layers."""


@dataclass(frozen=True)
class LayerSpec:
    """One layer, as config.json describes it. It may lack one of its two parts."""

    mixer: MixerSpec | None
    feed_forward: FeedForwardSpec | None
    residual: ResidualRule

    def matrix_elements(self, width: int) -> int:
        return sum(part.matrix_elements(width) for part in (self.residual, self.mixer, self.feed_forward) if part)

    def locate(self, tensors: LayerTensors) -> LayerWeights:
        return LayerWeights(
            residual=self.residual.locate(tensors),
            mixer=self.mixer.locate(tensors) if self.mixer else None,
            feed_forward=self.feed_forward.locate(tensors) if self.feed_forward else None,
        )


@dataclass(frozen=True)
class LayerWeights:
    """Where one layer's weights lie in a checkpoint."""

    residual: ResidualWeights
    mixer: PartWeights[Mixer] | None
    feed_forward: PartWeights[FeedForward] | None

    def memory_bytes(self, element_bytes: int) -> int:
        return sum(part.memory_bytes(element_bytes) for part in (self.residual, self.mixer, self.feed_forward) if part)


class Layer:
    """A loaded layer."""

    def __init__(self, weights: LayerWeights, loader: Loader, moe_index: int) -> None:
        self._kernels = loader.kernels
        self._moe_index = moe_index
        self._residual = weights.residual.load(loader)
        self.mixer = weights.mixer.load(loader) if weights.mixer else None
        self._feed_forward = weights.feed_forward.load(loader) if weights.feed_forward else None

    def mix(self, stream: Stream, caches: Sequence[Cache], kept: Tensor | None, mixing: Mixing | None = None) -> None:
        """Run the mixer, and add its result to the stream. With `kept`, all other tokens are dropped after it."""
        if not self.mixer:
            return
        rows = self._residual.before_mixer(stream)
        rows = mixing(self.mixer, rows, caches) if mixing else self.mixer.mix(rows, caches)
        if kept is not None:
            rows = rows[kept]
            stream.keep(kept)
        self._residual.after_mixer(stream, self._kernels.linear(rows, self.mixer.output))

    def feed_forward(
        self, stream: Stream, token_ids: Tensor, experts: Experts, visit: Visit = lambda stage, rows, results: ()
    ) -> Generator[Pause, None, None]:
        if not self._feed_forward:
            return
        rows = self._residual.before_feed_forward(stream)
        yield from visit(Stage.BEFORE_FEED_FORWARD, rows.dense, None)
        results = yield from self._feed_forward.forward(rows, token_ids, experts, self._moe_index)
        yield from visit(Stage.AFTER_FEED_FORWARD, rows.dense, results)
        self._residual.after_feed_forward(stream, results)
