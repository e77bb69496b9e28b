"""Running a model over passages of text with one layer in memory, while a stand-in multiplies by its matrices."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Protocol, cast

import torch
from torch import Tensor, float32, int32

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for
from moesaic.workers.kernels.interface import ExpertTable, Kernels, Matrix, Paging, StateSlots
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.models.checkpoint.read_tensors import read_tensor
from moesaic.workers.models.checkpoint.stored_formats import Picked, Weight
from moesaic.workers.models.checkpoint.weight_map import ExpertWeights, Projection
from moesaic.workers.models.layers.cache_spec import StateSpec
from moesaic.workers.models.layers.layer import Cache, Layer, MixerSpec, TokenMixer
from moesaic.workers.models.layers.loader import Loader
from moesaic.workers.models.layers.memory import Here, Memories, Point, Stage
from moesaic.workers.models.model import Model
from moesaic.workers.models.services.experts_interface import ExpertCall, Experts
from moesaic.workers.models.services.pauses import Pause
from moesaic.workers.quantization.parts import Module
from moesaic.workers.tables.disk import DiskRows
from moesaic.workers.tables.fetched import fetched_tables


class StandIn(Protocol):
    """A replacement for the kernels on some matrices, which thereby sees their inputs. Its results are float32."""

    modules: "ModuleFinder"

    def linear(self, rows: Tensor, weights: Sequence[Weight], heads: int) -> Tensor:
        """As `Kernels.linear`, without a bias. At least one of the weights lies in one of `modules`."""

    def mlps(self, rows: Tensor, experts: Sequence[ExpertWeights], ids: Tensor, shares: Tensor) -> Tensor:
        """The weighted sum of any layer's experts, for [T, K] ids and shares. A dense MLP comes as a sole expert."""


class ModuleFinder:
    """Finds the module in which a weight lies, among some modules."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self._modules = {module.weight: module for module in modules}

    def find(self, weight: Weight) -> Module | None:
        module = self._modules.get(weight)
        return module or (self._modules.get(weight.source) if isinstance(weight, Picked) else None)

    def values(self, weights: Sequence[Weight], values_of: Callable[[Module], Tensor]) -> Tensor:
        """The weights, one below the other, as they would be if each module had these values."""
        matrices = []
        for weight in weights:
            if not (module := self.find(weight)):
                matrices.append(read_tensor(weight, float32))
            elif isinstance(weight, Picked) and weight != module.weight:
                matrices.append(values_of(module)[list(weight.rows)])
            else:
                matrices.append(values_of(module))
        return torch.cat(matrices)


def final_rows(
    model: Model, kernels: Kernels, passages: list[list[int]], stand_in: StandIn, after_layer: Callable[[], object]
) -> Tensor:
    """The rows that the head would get, for one passage after another."""
    spec, weights = model.spec, model.weights
    token_ids = torch.tensor([token for passage in passages for token in passage], dtype=int32)
    paging = _paging(list(map(len, passages)))
    loader = _Loader(cast(Kernels, _Kernels(kernels, stand_in)), max(map(len, passages)), stand_in.modules)
    experts = cast(Experts, _Experts(model, stand_in))
    ends = weights.ends.load(loader)
    embedded = read_tensor(weights.embedding, kernels.dtype)[token_ids].float()
    stream = ends.open(torch.zeros_like(embedded), embedded, spec.embedding_scale)
    memories = _load_memories(model, kernels, len(token_ids))
    started: dict[int, Any] = {}

    def mix_for_memory(number: int, mixer: TokenMixer, rows: Tensor) -> Tensor:
        own = spec.memory_caches[number]
        shape = int(paging.tables.max()) + 1, own.block_entries, own.elements
        return mixer.mix(rows, [Cache(paging, allocate(shape, float32 if own.is_float32 else kernels.dtype))])

    def visit(layer: int, stage: Stage, rows: Tensor | None, results: list[Tensor] | None) -> Iterable[Pause]:
        return memories.visit(started, Point(layer, stage), Here(token_ids, mix_for_memory, stream, rows, results))

    for index, (own_spec, own_weights) in enumerate(zip(spec.layers, weights.layers, strict=True)):
        _wait_for_each(visit(index, Stage.BEFORE_LAYER, None, None))
        layer = Layer(own_weights, loader, sum(routed < index for routed in spec.routed_layers))
        if own_spec.mixer:
            layer.mix(stream, _caches(own_spec.mixer, kernels, paging), None)
        _wait_for_each(layer.feed_forward(stream, token_ids, experts, partial(visit, index)))
        after_layer()
    return ends.close(stream)


def _load_memories(model: Model, kernels: Kernels, tokens: int) -> Memories:
    """Their matrices are never quantized, and their tables stay on disk."""
    tables = None
    if model.spec.memory_tables:
        tables = fetched_tables(model.spec, kernels, tokens, DiskRows(model.weights.memory_tables, kernels.dtype).start)
    loader = Loader(kernels, memory_tables=tables)
    return Memories(model.spec.memories, [memory.load(loader) for memory in model.weights.memories])


def _wait_for_each(pauses: Iterable[Pause]) -> None:
    for pause in pauses:
        pause.begin()
        pause.wait()


def _paging(lengths: list[int]) -> Paging:
    """Each passage has blocks of its own for all its tokens, and one slot for each recurrent state."""
    starts = torch.tensor([0, *accumulate(lengths)], dtype=int32)
    block_starts = torch.tensor([0, *accumulate(map(blocks_for, lengths))], dtype=int32)
    places = torch.arange(blocks_for(max(lengths)), dtype=int32)
    tables = (block_starts[:-1, None] + places).minimum(block_starts[1:, None] - 1)
    sequences = torch.arange(len(lengths), dtype=int32)
    owners = sequences.repeat_interleave(starts.diff())
    positions = torch.arange(len(owners), dtype=int32) - starts[owners]
    states = StateSlots(owners.masked_fill(positions == 0, -1), owners, torch.zeros_like(owners))
    return Paging(positions, block_starts[owners] * BLOCK_TOKENS + positions, starts, sequences, tables, states)


def _caches(mixer: MixerSpec, kernels: Kernels, paging: Paging) -> list[Cache]:
    caches = []
    for own, shape in zip(mixer.caches, mixer.block_shapes(kernels), strict=True):
        blocks = len(paging.tables) if isinstance(own, StateSpec) else int(paging.tables.max()) + 1
        caches.append(Cache(paging, allocate((blocks, *shape), float32 if own.is_float32 else kernels.dtype)))
    return caches


@dataclass(frozen=True)
class _Unread:
    """In place of a `Matrix` that the stand-in multiplies by."""

    projection: Projection
    heads: int


class _Loader(Loader):
    """A loader that leaves the stand-in's matrices, and all MLPs, unread."""

    def __init__(self, kernels: Kernels, max_positions: int, modules: ModuleFinder) -> None:
        super().__init__(kernels, max_positions)
        self._modules = modules

    def matrix(self, projection: Projection, heads: int = 1) -> Matrix:
        if any(map(self._modules.find, projection.weights)):
            return cast(Matrix, _Unread(projection, heads))
        return super().matrix(projection, heads)

    def sole_expert(self, weights: ExpertWeights) -> ExpertTable:
        return cast(ExpertTable, weights)


class _Kernels:
    """A kernel set that hands what `_Loader` left unread to the stand-in."""

    def __init__(self, kernels: Kernels, stand_in: StandIn) -> None:
        self._kernels = kernels
        self._stand_in = stand_in

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def linear(self, rows: Tensor, matrix: Matrix | _Unread, rounded: bool = False) -> Tensor:
        if isinstance(matrix, Matrix):
            return self._kernels.linear(rows, matrix, rounded)
        results = self._stand_in.linear(rows, matrix.projection.weights, matrix.heads)
        if biases := matrix.projection.biases:
            results += torch.cat([read_tensor(bias, float32) for bias in biases])
        return results.to(self._kernels.dtype) if rounded else results

    def experts(self, rows: Tensor, ids: Tensor, mlp: ExpertWeights, out: Tensor) -> int:
        out.copy_(self._stand_in.mlps(rows, [mlp], ids, torch.ones(ids.shape)))
        return 1


class _Experts:
    """Routed experts that run on the stand-in. It has only the members of `Experts` that a layer uses."""

    is_local = True
    is_recordable = False

    def __init__(self, model: Model, stand_in: StandIn) -> None:
        self._layers = model.weights.moe_layers
        self._stand_in = stand_in

    def dispatch(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> ExpertCall:
        total = self._stand_in.mlps(rows, self._layers[layer].experts, expert_ids, weights)
        return ExpertCall(start=lambda: None, wait=lambda: None, combine=lambda: total)
