"""The forward pass of everything but the routed experts. Dimensions are as in `kernels.interface`."""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor

from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.workers.kernels.interface import Kernels, Paging
from moesaic.workers.models.checkpoint.weight_map import Projection
from moesaic.workers.models.layers.experts_interface import ExpertCall, Experts
from moesaic.workers.models.layers.layer import Layer, ResidualStream
from moesaic.workers.models.layers.loader import Loader
from moesaic.workers.models.layers.pauses import Pass
from moesaic.workers.models.model import Model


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

    @classmethod
    def of(cls, tokens: Tensor, starts: Tensor, sequence_ids: Tensor, wanted: Tensor, stores: Stores) -> Self:
        """`tokens` has rows of token ids, of positions, and of slots for each group of the cache."""
        token_ids, positions, *slots = tokens
        pagings = [
            Paging(positions, own, starts, sequence_ids, table) for own, table in zip(slots, stores.tables, strict=True)
        ]
        return cls(token_ids, pagings, wanted, stores.routes)


class _NotingRoutes:
    """As much of `Experts` as a layer uses. It notes each token's experts on the way."""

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


class Decoder:
    """A loaded model without its routed experts."""

    def __init__(self, model: Model, kernels: Kernels, max_positions: int, streaming: bool = False) -> None:
        """A `streaming` decoder holds one layer at a time, and can run only once."""
        self.spec = spec = model.spec
        self.kernels = kernels
        [self.block_shape] = {layer.mixer.block_shape(kernels) for layer in spec.layers}  # in one layer
        self.block_bytes = spec.cache.layers_per_block * math.prod(self.block_shape) * kernels.dtype.itemsize
        self.most_blocks = blocks_for(max_positions)  # in one sequence's table

        weights = model.weights
        loader = Loader(kernels, max_positions)
        self._embedding = loader.matrix(Projection((weights.embedding,)))
        layers = (
            Layer(own, loader, moe_index=bisect.bisect_left(spec.routed_layers, index))
            for index, own in enumerate(weights.layers)
        )
        self._layers: Iterable[Layer] = layers if streaming else list(layers)
        self._final_norm = loader.vector(weights.final_norm)
        is_tied = weights.head == weights.embedding
        self._head = self._embedding if is_tied else loader.matrix(Projection((weights.head,)))

    def forward(self, batch: Batch, cache: list[Tensor], experts: Experts) -> Pass:
        """Extend the cache by the batch, and return the final rows of its wanted tokens."""
        embedded = self.embed(batch.token_ids)
        return self.run_layers(embedded, torch.zeros_like(embedded), batch, cache, experts)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.kernels.lookup(self._embedding, token_ids)

    def run_layers(self, embedded: Tensor, zeros: Tensor, batch: Batch, cache: list[Tensor], experts: Experts) -> Pass:
        """`zeros` becomes the residual stream. For a decode step, this calls nothing but kernels."""
        spec = self.spec
        stream = ResidualStream(self.kernels, zeros, embedded, spec.embedding_scale)
        wanted = batch.wanted if len(batch.wanted) < len(embedded) else None
        if batch.routes is not None:
            experts = cast(Experts, _NotingRoutes(experts, self.kernels, batch.routes, batch.pagings[0].slots))
        for index, layer in enumerate(self._layers):
            # After the last mixer the cache is complete, so only the wanted tokens matter, unless routes are noted.
            kept = wanted if index == spec.depth - 1 and batch.routes is None else None
            paging = batch.pagings[spec.cache.group_of_layer[index]]
            yield from layer.forward(stream, paging, cache[index], experts, kept)
        rows = stream.normalized(self._final_norm, spec.layers[-1].residual.eps)
        return rows if wanted is None or batch.routes is None else rows[wanted]

    def logits(self, rows: Tensor) -> Tensor:
        return self.kernels.linear(rows, self._head).div_(self.spec.logit_divisor)
