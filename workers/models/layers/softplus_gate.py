"""DeepSeek-V4's gates, which score an expert by the root of a softplus. Some take the experts from the token's id."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import Routing
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.layers.gate import Gate, GateSpec, GateWeights, LoadedGate

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.models.layers.loader import Loader


@dataclass(frozen=True)
class SoftplusGate(GateSpec):
    """A gate that scores an expert by `sqrt(softplus(logit))`. Of its `Routing`, only `top_k` and `scale` count."""

    listed_tokens: int = 0  # the size of the vocabulary if a table lists each token's experts, and otherwise 0

    def locate(self, tensors: LayerTensors, module: str, gate: str, experts: int, routing: Routing) -> GateWeights:
        matrix = tensors.projection({gate: experts}, tensors.width)
        if self.listed_tokens:
            table = tensors.integers(f"{gate}.tid2eid", self.listed_tokens, routing.top_k)
            return SoftplusWeights(routing, matrix, None, table)
        names = f"{gate}.bias", self.merit_bias.format(gate=gate)  # the first is the published one
        bias = tensors.tensor(next(filter(tensors.has_tensor, names), names[0]), experts)
        return SoftplusWeights(routing, matrix, bias, None)


@dataclass(frozen=True)
class SoftplusWeights(GateWeights):
    """Where such a gate's weights lie."""

    table: Extent | None

    @property
    def follows_rows(self) -> bool:
        return self.table is None

    def memory_bytes(self, element_bytes: int) -> int:
        return super().memory_bytes(element_bytes) + (8 * self.table.elements if self.table else 0)

    def load(self, loader: Loader, rescale: Tensor | None = None) -> Gate:
        return _LoadedSoftplusGate(self, loader, rescale)


class _LoadedSoftplusGate(LoadedGate):
    def __init__(self, weights: SoftplusWeights, loader: Loader, rescale: Tensor | None) -> None:
        from moesaic.workers.kernels.hyper.reference import HyperOperations

        super().__init__(weights, loader, rescale)
        self._operations = loader.kernels.extension(HyperOperations)
        self._table = _read_table(weights.table, self.matrix.outputs, loader) if weights.table else None

    def choose(self, rows: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.kernels.linear(rows, self.matrix)
        return self._operations.route(logits, self.routing, self.merit_bias, self._table, token_ids)


def _read_table(extent: Extent, experts: int, loader: Loader) -> Tensor:
    """Read the table of each token's experts, in the form that `HyperOperations.route` takes.

    The experts' kernels must not get one expert twice for a token. So an expert that is listed again counts that
    often in its first place, and its other places go to unlisted experts that count for nothing.
    """
    import torch

    ids = loader.integers(extent)
    if not ids.is_meta and not 0 <= ids.min() <= ids.max() < experts:
        raise CheckpointError(f"{extent.name} in {extent.path} names an expert that is not among the model's {experts}")
    is_same = ids[:, :, None] == ids[:, None, :]
    is_repeat = is_same.tril(-1).any(2)
    counts = is_same.sum(2).masked_fill(is_repeat, 0)
    is_listed = (ids[:, :, None] == torch.arange(ids.shape[1], device=ids.device)).any(1)
    unlisted_first = is_listed.int().argsort(dim=1, stable=True)  # of the first K experts, which are enough
    spares = unlisted_first.gather(1, (is_repeat.cumsum(1) - 1).clamp(min=0))
    return torch.stack([spares.where(is_repeat, ids), counts], dim=1).int()
