"""The forward pass of everything but the routed experts. Dimensions are as in `kernels.interface`."""

import bisect
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias, cast

import torch
from torch import Tensor, float32

from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.workers.kernels.elementwise.reference import Elementwise
from moesaic.workers.kernels.interface import Kernels, Matrix, Paging, StateSlots
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.models.checkpoint.weight_map import Projection
from moesaic.workers.models.image_rows import ImageRows
from moesaic.workers.models.layers.cache_spec import AnyCache
from moesaic.workers.models.layers.layer import Cache, Layer, SeparableMixer, TokenMixer
from moesaic.workers.models.layers.loader import Loader, StreamedLayers
from moesaic.workers.models.layers.memory import Here, Memories, Point, Stage
from moesaic.workers.models.layers.rope import RotaryPositions
from moesaic.workers.models.model import Model
from moesaic.workers.models.services.experts_interface import ExpertCall, Experts
from moesaic.workers.models.services.pauses import Pass, Pause
from moesaic.workers.models.services.tables_interface import Table

Caches: TypeAlias = list[list[Tensor]]  # for each layer, the memory of each of its caches
LayerMixing: TypeAlias = Callable[[int, TokenMixer, Tensor, Sequence[Cache]], Tensor]  # a `Mixing` told the layer


class Stores(NamedTuple):
    """What a pass needs beside the layers' caches, on the decoder's device."""

    tables: Tensor  # for each of the cache's groups, as `Paging` has them
    routes: Tensor | None = None  # [MoE layers, slots of the first group, K], where each token's experts are noted


@dataclass(frozen=True)
class Batch:
    """The tokens of one forward pass, on the decoder's device."""

    token_ids: Tensor  # [T]
    pagings: list[Paging]  # for each of the cache's groups
    wanted: Tensor  # the tokens, by their place in the batch, whose logits will be needed
    routes: Tensor | None = None  # as `Stores` has it
    lagging: Tensor | None = None  # [T], the positions that RoPE goes by, if the model's images can make them lag
    images: ImageRows | None = None

    @classmethod
    def of(
        cls,
        tokens: Tensor,
        starts: Tensor,
        sequence_ids: Tensor,
        wanted: Tensor,
        stores: Stores,
        images: ImageRows | None = None,
    ) -> Self:
        """The rows of `tokens` are ids, positions, slots for each cache group, any `lagging`, and any `StateSlots`."""
        token_ids, positions, *slots = tokens
        others = slots[len(stores.tables) :]
        states = None
        if len(others) >= 3:
            states = StateSlots(*others[-3:])
            others = others[:-3]
        lagging = others[0] if others else None
        pagings = [
            Paging(positions, own, starts, sequence_ids, table, states)
            for own, table in zip(slots, stores.tables, strict=False)
        ]
        return cls(token_ids, pagings, wanted, stores.routes, lagging, images)


class _NotingRoutes:
    """A wrapper of `Experts` that records each token's experts. It has only the members that a layer uses."""

    def __init__(self, experts: Experts, kernels: Kernels, routes: Tensor, slots: Tensor) -> None:
        self.is_local = experts.is_local
        self.is_recordable = experts.is_recordable
        self._experts = experts
        self._kernels = kernels
        self._routes = routes
        self._slots = slots

    def dispatch(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> ExpertCall:
        self._kernels.store_ids(self._routes[layer], self._slots, expert_ids)
        return self._experts.dispatch(layer, rows, expert_ids, weights)


class _Block(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, cache: AnyCache, shape: tuple[int, ...], dtype: torch.dtype) -> Self:
        if cache.int8_bytes:
            return cls((cache.block_bytes(dtype.itemsize),), torch.int8)
        return cls(shape, float32 if cache.is_float32 else dtype)


def _pause_for_weights(streamed: StreamedLayers, layer: int, moe_index: int, routed_layers: list[int]) -> Pause:
    """The pause in which a micro-batch waits for a streamed layer's weights, which are loaded once for all of them.

    After an MoE layer the other micro-batches are waiting for that layer's experts, so this one may go ahead, and its
    work overlaps their exchange. After any other layer, they must first catch up.
    """
    follows_experts = layer - 1 in routed_layers
    return Pause(moe_index, lambda: None, partial(streamed.enter, layer, follows_experts), keeps_turn=follows_experts)


class Decoder:
    """A loaded model without its routed experts."""

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        max_positions: int,
        tables_of: "Decoder | None" = None,
        streamed: StreamedLayers | None = None,
        memory_tables: Mapping[str, Table] | None = None,
    ) -> None:
        """With `tables_of`, it uses that decoder's embedding and head. `memory_tables` are as `Loader` has them."""
        self.spec = spec = model.spec
        self.kernels = kernels
        self._elementwise = kernels.extension(Elementwise)
        self._blocks: dict[tuple[int, int], _Block] = {}  # by pool and tensor
        for layer, places in zip(spec.layers, spec.cache.places[: spec.depth], strict=True):
            if layer.mixer:
                for place, own, shape in zip(
                    places, layer.mixer.caches, layer.mixer.block_shapes(kernels), strict=True
                ):
                    self._blocks[place.pool, place.tensor] = _Block.of(own, shape, kernels.dtype)
        for own, [place] in zip(spec.memory_caches, spec.cache.places[spec.depth :], strict=True):
            self._blocks[place.pool, place.tensor] = _Block.of(own, (own.block_entries, own.elements), kernels.dtype)
        self.block_bytes = [0] * len(spec.cache.pools)
        for (pool, _), block in self._blocks.items():
            self.block_bytes[pool] += math.prod(block.shape) * block.dtype.itemsize
        self._last_mixer = max(index for index, layer in enumerate(spec.layers) if layer.mixer)
        self.most_blocks = blocks_for(max_positions)  # in one sequence's table

        weights = model.weights
        loader = Loader(kernels, max_positions, memory_tables)
        self._embedding: Matrix = tables_of._embedding if tables_of else loader.matrix(Projection((weights.embedding,)))
        self._layers: list[Layer] = []
        self.weight_pauses: dict[int, Pause] = {}  # before each layer that streams
        for index, layer_weights in enumerate(weights.layers):
            moe_index = bisect.bisect_left(spec.routed_layers, index)
            with contextlib.ExitStack() as stack:
                own_loader = loader
                if streamed and index in streamed:
                    own_loader = stack.enter_context(streamed.loading(index, loader))
                    self.weight_pauses[index] = _pause_for_weights(streamed, index, moe_index, spec.routed_layers)
                self._layers.append(Layer(layer_weights, own_loader, moe_index))
        self._memories = Memories(spec.memories, [memory.load(loader) for memory in weights.memories])
        waits_for_rows = not all(table.is_resident for table in loader.memory_tables.values())
        self.has_pauses = bool(self.weight_pauses) or waits_for_rows  # for anything but experts
        self._ends = weights.ends.load(loader)
        self._head: Matrix = tables_of._head if tables_of else self._embedding
        if not tables_of and weights.head != weights.embedding:
            self._head = loader.matrix(Projection((weights.head,)))

    def new_caches(self, blocks: Sequence[int]) -> tuple[Caches, list[list[Tensor]]]:
        """Allocate the caches, with so many blocks in each pool. Groups may share a tensor, but never a block.

        It also returns the same memory by pool, as stacks of [tensors, blocks, ...].
        """
        device = self.kernels.device
        # Tensors that are alike are allocated together, since small ones would not get huge pages.
        alike: dict[tuple[int, _Block], list[int]] = {}
        for (pool, tensor), block in self._blocks.items():
            alike.setdefault((pool, block), []).append(tensor)
        stacks: list[list[Tensor]] = [[] for _ in blocks]
        memory = {}
        for (pool, (shape, dtype)), tensors in alike.items():
            stacks[pool].append(allocate((len(tensors), blocks[pool], *shape), dtype, device))
            memory.update({(pool, tensor): own for tensor, own in zip(tensors, stacks[pool][-1], strict=True)})
        return [[memory[place.pool, place.tensor] for place in places] for places in self.spec.cache.places], stacks

    def forward(self, batch: Batch, cache: Caches, experts: Experts, mixing: LayerMixing | None = None) -> Pass:
        """Extend the cache by the batch, and return the final rows of its wanted tokens."""
        embedded = self.embed(batch.token_ids)
        if batch.images:
            batch.images.replace_embeddings(embedded, self.kernels.dtype)
        return self.run_layers(embedded, torch.zeros_like(embedded), batch, cache, experts, mixing)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.kernels.lookup(self._embedding, token_ids)

    def run_layers(
        self,
        embedded: Tensor,
        zeros: Tensor,
        batch: Batch,
        cache: Caches,
        experts: Experts,
        mixing: LayerMixing | None = None,
    ) -> Pass:
        """`forward` after the embedding. `zeros` becomes the residual stream. A decode step calls only kernels."""
        spec = self.spec
        stream = self._ends.open(zeros, embedded, spec.embedding_scale)
        wanted = batch.wanted if len(batch.wanted) < len(embedded) else None
        if batch.routes is not None:
            experts = cast(Experts, _NotingRoutes(experts, self.kernels, batch.routes, batch.pagings[0].slots))
        self._note_rotary_positions(batch)
        token_ids = batch.token_ids
        # After the last mixer the cache is complete, so only the wanted tokens matter, unless others need them all.
        keeps_all = batch.routes is not None or self._memories.run_after(Point(self._last_mixer, Stage.BEFORE_LAYER))
        started: dict[int, Any] = {}

        def mix_for_memory(number: int, mixer: TokenMixer, rows: Tensor) -> Tensor:
            caches = self._caches_of(spec.depth + number, batch, cache)
            return mixing(spec.depth + number, mixer, rows, caches) if mixing else mixer.mix(rows, caches)

        def visit(layer: int, stage: Stage, rows: Tensor | None, results: list[Tensor] | None) -> Iterable[Pause]:
            here = Here(batch.token_ids, mix_for_memory, stream, rows, results)
            return self._memories.visit(started, Point(layer, stage), here)

        for index, layer in enumerate(self._layers):
            yield from visit(index, Stage.BEFORE_LAYER, None, None)
            if index in self.weight_pauses:
                yield self.weight_pauses[index]
            kept = wanted if index == self._last_mixer and not keeps_all else None
            layer.mix(stream, self._caches_of(index, batch, cache), kept, partial(mixing, index) if mixing else None)
            token_ids = token_ids if kept is None else token_ids[kept]
            yield from layer.feed_forward(stream, token_ids, experts, partial(visit, index))
            if batch.images:
                batch.images.add_after(index, stream, spec, self.kernels.dtype)
        rows = self._ends.close(stream)
        return rows[wanted] if keeps_all and wanted is not None else rows

    def separable_mixers(self, batch: Batch, cache: Caches) -> Iterator[tuple[int, SeparableMixer, list[Cache]]]:
        """The mixers whose heads can be split among workers, each with its layer and its caches."""
        for index, (spec, layer) in enumerate(zip(self.spec.layers, self._layers, strict=True)):
            if spec.mixer and spec.mixer.separable_heads:
                if index in self.weight_pauses:
                    self.weight_pauses[index].wait()
                yield index, cast(SeparableMixer, layer.mixer), self._caches_of(index, batch, cache)

    def logits(self, rows: Tensor) -> Tensor:
        logits = self.kernels.linear(rows, self._head).div_(self.spec.logit_divisor)
        if self.spec.logit_cap:
            self._elementwise.soft_cap(logits, self.spec.logit_cap)
        return logits

    def _note_rotary_positions(self, batch: Batch) -> None:
        if batch.lagging is not None and (vision := self.spec.vision):
            by_column = batch.images.positions_by_column(batch.lagging, vision.axes) if batch.images else None
            for paging in batch.pagings:
                paging.derived[RotaryPositions] = RotaryPositions(batch.lagging, by_column)

    def _caches_of(self, layer: int, batch: Batch, cache: Caches) -> list[Cache]:
        own = zip(self.spec.cache.places[layer], cache[layer], strict=True)
        return [Cache(batch.pagings[place.group], memory) for place, memory in own]
