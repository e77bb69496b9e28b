"""Finding one layer's tensors in a checkpoint."""

from collections.abc import Mapping, Sequence

from moesaic.workers.models.checkpoint.find_matrix import Matrices
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.stored_formats import Weight, pick
from moesaic.workers.models.checkpoint.weight_map import ExpertWeights, Projection


class LayerTensors:
    """Looks tensors up by their names within one layer, and refuses any that is missing or has another shape."""

    def __init__(self, matrices: Matrices, prefix: str, width: int) -> None:
        self.width = width  # the model's
        self._matrices = matrices
        self._prefix = prefix

    def has_tensor(self, name: str) -> bool:
        return self._prefix + name in self._matrices.checkpoint

    def has_matrix(self, module: str) -> bool:
        return self._prefix + module in self._matrices

    def tensor(self, name: str, *shape: int) -> Extent:
        return self._matrices.checkpoint.tensor(self._prefix + name, *shape)

    def matrix(self, module: str, outputs: int, inputs: int) -> Weight:
        return self._matrices.find(self._prefix + module, outputs, inputs)

    def mxfp4_stack(self, name: str, count: int, outputs: int, inputs: int) -> list[Weight]:
        return self._matrices.find_mxfp4(self._prefix + name, count, outputs, inputs)

    def projection(self, outputs: Mapping[str, int], inputs: int, biased: bool = False) -> Projection:
        """The modules in `outputs` as one matrix."""
        weights = tuple(self.matrix(module, count, inputs) for module, count in outputs.items())
        if not biased:
            return Projection(weights)
        return Projection(weights, tuple(self.tensor(f"{module}.bias", count) for module, count in outputs.items()))

    def mlp(self, modules: Sequence[str], inner: int) -> ExpertWeights:
        """`modules` are the gate, up and down matrices. The first two may be one module."""
        down = self.matrix(modules[-1], self.width, inner)
        if len(modules) == 3:
            gate, up = (self.matrix(module, inner, self.width) for module in modules[:2])
            return ExpertWeights(gate, up, down)
        both = self.matrix(modules[0], 2 * inner, self.width)
        return ExpertWeights(pick(both, range(inner)), pick(both, range(inner, 2 * inner)), down)
