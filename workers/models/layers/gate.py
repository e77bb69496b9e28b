"""The gate of a mixture of experts, which gives each token its experts and their weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from moesaic.workers.kernels.formats import Routing
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.weight_map import Projection

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.models.layers.loader import Loader


class Gate(Protocol):
    """A loaded gate."""

    def choose(self, rows: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """As `Kernels.gate`."""


@dataclass(frozen=True)
class GateSpec:
    """A gate that follows its `Routing`. A gate with other rules inherits from this class and from `GateWeights`."""

    biased: bool = False
    merit_bias: str = "{gate}.e_score_correction_bias"  # its name, in terms of the MoE `module` and its `gate`
    expert_scales: str = ""  # the name of a factor for each expert's weight, if there are any

    def locate(self, tensors: LayerTensors, module: str, gate: str, experts: int, routing: Routing) -> GateWeights:
        bias_name = self.merit_bias.format(module=module, gate=gate)
        merit_bias = tensors.tensor(bias_name, experts) if routing.sigmoid else None
        matrix = tensors.projection({gate: experts}, tensors.width, self.biased)
        scales = tensors.tensor(self.expert_scales, experts) if self.expert_scales else None
        return GateWeights(routing, matrix, merit_bias, expert_scales=scales)


@dataclass(frozen=True)
class GateWeights:
    """Where a gate's weights lie."""

    routing: Routing
    matrix: Projection
    merit_bias: Extent | None
    expert_scales: Extent | None = field(default=None, kw_only=True)

    @property
    def follows_rows(self) -> bool:
        """Whether the rows alone decide on the experts, so that those can be guessed from similar rows."""
        return True

    def memory_bytes(self, element_bytes: int) -> int:
        return self.matrix.memory_bytes(element_bytes)

    def load(self, loader: Loader, rescale: Tensor | None = None) -> Gate:
        """With `rescale`, it is a gate for rows that have yet to be multiplied by that."""
        return LoadedGate(self, loader, rescale)


class LoadedGate:
    """The `Gate` of a `GateSpec`."""

    def __init__(self, weights: GateWeights, loader: Loader, rescale: Tensor | None) -> None:
        from moesaic.workers.kernels.elementwise.reference import Elementwise

        self.kernels = kernels = loader.kernels
        self._elementwise = kernels.extension(Elementwise)
        self._expert_scales = loader.vector(weights.expert_scales) if weights.expert_scales else None
        self.routing = weights.routing
        self.merit_bias = loader.vector(weights.merit_bias) if weights.merit_bias else None
        if rescale is None:
            self.matrix = loader.matrix(weights.matrix)
        else:
            [weight] = weights.matrix.weights
            bias = next((loader.values(own).float() for own in weights.matrix.biases), None)
            self.matrix = kernels.pack((loader.values(weight) * rescale.cpu()).to(kernels.dtype), bias)

    def choose(self, rows: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        ids, weights = self.kernels.gate(rows, self.matrix, self.routing, self.merit_bias)
        if self._expert_scales is not None:
            self._elementwise.scale_by_id(weights, ids, self._expert_scales)
        return ids, weights
