"""The memory that a model's weights take, whether they were found in a checkpoint or foretold from its configs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from moesaic.protos.contracts.settings import ELEMENT_BYTES
from moesaic.workers.models.layers.model_spec import ModelSpec, ModelWeights
from moesaic.workers.residency import Residency, choose_residency, least_bytes

_PADDING = 1.05  # more than a kernel set adds to a layer of any real size


@dataclass(frozen=True)
class WeightSizes:
    """The sizes of a model's weights once they are loaded, without the padding that a kernel set may add."""

    dtype: str
    dense_bytes: int  # all matrices that are not routed experts or memory tables
    expert_bytes: tuple[int, ...]  # one expert of each MoE layer
    all_experts_bytes: int
    drafting_bytes: int = 0  # of a prediction layer or a draft model, which each attention worker holds whole
    layer_bytes: tuple[int, ...] = ()  # each layer's part of `dense_bytes`
    section_bytes: tuple[int, ...] = ()  # one section of each memory table
    all_tables_bytes: int = 0

    @classmethod
    def exact(cls, spec: ModelSpec, weights: ModelWeights, dtype: str) -> Self:
        element_bytes = ELEMENT_BYTES[dtype]
        expert_bytes = tuple(sum(layer.expert_format.part_bytes(element_bytes)) for layer in weights.moe_layers)
        layer_bytes = tuple(layer.memory_bytes(element_bytes) for layer in weights.layers)
        dense_bytes = weights.dense_bytes(element_bytes)
        return cls(
            dtype,
            dense_bytes,
            expert_bytes,
            sum(expert_bytes) * spec.experts,
            layer_bytes=layer_bytes,
            section_bytes=tuple(table.section_rows * table.width * element_bytes for table in spec.memory_tables),
            all_tables_bytes=sum(table.rows * table.width * element_bytes for table in spec.memory_tables),
        )

    @property
    def placed_bytes(self) -> int:
        """All that expert workers would share among them: the routed experts and the memory tables."""
        return self.all_experts_bytes + self.all_tables_bytes

    @property
    def all_bytes(self) -> int:
        return self.dense_bytes + self.placed_bytes

    @property
    def fixed_bytes(self) -> int:
        """The dense weights that never stream, such as the embedding and the head."""
        return self.dense_bytes - sum(self.layer_bytes)

    @property
    def least_dense_bytes(self) -> int:
        """The smallest budget for the dense weights."""
        return min(self.fixed_bytes + int(_PADDING * least_bytes(self.layer_bytes)), self.dense_bytes)

    def residency(self, budget_bytes: int | None) -> Residency:
        """Which layers stream under a budget for all dense weights. `taken_bytes` includes those outside the layers."""
        if budget_bytes is None or budget_bytes >= self.dense_bytes:
            return Residency(0, self.dense_bytes)
        chosen = choose_residency(self.layer_bytes, budget_bytes - self.fixed_bytes)
        return chosen._replace(taken_bytes=self.fixed_bytes + chosen.taken_bytes)

    def as_packed(self, layer_bytes: tuple[int, ...]) -> Self:
        """With the layers' sizes under one kernel set. A layer's few matrices that are not packed never stream."""
        fixed_bytes = self.dense_bytes - sum(map(min, layer_bytes, self.layer_bytes))
        return replace(self, dense_bytes=fixed_bytes + sum(layer_bytes), layer_bytes=layer_bytes)

    def bytes_of(self, experts: Iterable[tuple[int, int]]) -> int:
        """The size of these (layer, expert) pairs of a placement together. It counts a short section as a whole one."""
        sizes = self.expert_bytes + self.section_bytes
        return sum(sizes[layer] for layer, _ in experts)
