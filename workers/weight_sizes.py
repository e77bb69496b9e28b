"""The memory that a model's weights take, whether they were found in a checkpoint or foretold from its configs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from moesaic.protos.contracts.settings import ELEMENT_BYTES
from moesaic.workers.models.layers.model_spec import ModelSpec, ModelWeights


@dataclass(frozen=True)
class WeightSizes:
    """The sizes of a model's weights once they are loaded, without the padding that a kernel set may add."""

    dtype: str
    dense_bytes: int  # all matrices that are not routed experts
    expert_bytes: tuple[int, ...]  # one expert of each MoE layer
    all_experts_bytes: int
    drafting_bytes: int = 0  # of a prediction layer or a draft model, which each attention worker holds whole

    @classmethod
    def exact(cls, spec: ModelSpec, weights: ModelWeights, dtype: str) -> Self:
        element_bytes = ELEMENT_BYTES[dtype]
        expert_bytes = tuple(sum(layer.expert_format.part_bytes(element_bytes)) for layer in weights.moe_layers)
        return cls(dtype, weights.dense_bytes(element_bytes), expert_bytes, sum(expert_bytes) * spec.experts)

    @property
    def all_bytes(self) -> int:
        return self.dense_bytes + self.all_experts_bytes

    def bytes_of(self, experts: Iterable[tuple[int, int]]) -> int:
        """The size of these (layer, expert) pairs together."""
        return sum(self.expert_bytes[layer] for layer, _ in experts)
