"""The forward pass of everything but the experts. Dimensions are as in `kernels.interface`."""

import math
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from moesaic.protos.blocks import blocks_for
from moesaic.workers.exchange.seam import Experts
from moesaic.workers.kernels.formats import ExpertFormat
from moesaic.workers.kernels.interface import ExpertTable, Heads, Kernels, Matrix, Paging
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.models.checkpoint import Extent
from moesaic.workers.models.families import Model
from moesaic.workers.models.spec import LayerWeights, ModelSpec, Projection, SharedWeights
from moesaic.workers.models.tensors import read_tensor

# A forward pass pauses in each layer while its rows are with the experts, so that another can run meanwhile.
Pass: TypeAlias = Generator[int, None, Tensor]


def finish(forward: Pass) -> Tensor:
    """Run a pass to its end, alone."""
    try:
        while True:
            next(forward)
    except StopIteration as end:
        rows: Tensor = end.value
        return rows


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor  # [T]
    paging: Paging
    wanted: Tensor  # the tokens, by their place in the step, whose logits will be needed


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    qkv: Matrix
    attention_output: Matrix
    expert_norm: Tensor
    gate: Matrix
    shared: ExpertTable | None


class Decoder:
    def __init__(self, model: Model, kernels: Kernels, max_positions: int, streaming: bool = False) -> None:
        """A `streaming` decoder holds one layer at a time, and can run only once."""
        spec, weights = model.spec, model.weights
        self.spec = spec
        self.kernels = kernels
        self._heads = Heads(spec.query_heads, spec.kv_heads, spec.head_dim)
        self.block_shape = kernels.block_shape(self._heads)  # in one layer
        self.block_bytes = spec.layers * math.prod(self.block_shape) * kernels.dtype.itemsize  # in all layers
        self.most_blocks = blocks_for(max_positions)  # of one sequence
        self._rotations = _rotations(spec, max_positions).to(kernels.device)
        self._embedding = self._load(Projection((weights.embedding,)))
        layers = map(self._load_layer, weights.layers)
        self._layers: Iterable[_Layer] = layers if streaming else list(layers)
        self._final_norm = self._load_norm(weights.final_norm)
        self._head = self._embedding if weights.head == weights.embedding else self._load(Projection((weights.head,)))

    def forward(self, batch: Batch, cache: list[Tensor], experts: Experts) -> Pass:
        """Extend the cache by the batch, and return the final rows of its wanted tokens."""
        embedded = self.embed(batch.token_ids)
        return self.run_layers(embedded, torch.zeros_like(embedded), batch, cache, experts)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.kernels.lookup(self._embedding, token_ids)

    def run_layers(
        self, embedded: Tensor, residual: Tensor, batch: Batch, cache: list[Tensor], experts: Experts
    ) -> Pass:
        """`residual` starts at zero. For a decode step without shared experts, this calls nothing but kernels."""
        kernels, spec, heads, paging = self.kernels, self.spec, self._heads, batch.paging
        # Each block's result, `delta`, joins the residual stream inside the next norm.
        delta, scale = embedded, spec.embedding_scale
        for index, layer in enumerate(self._layers):
            rows = kernels.add_norm(residual, delta, scale, layer.attention_norm, spec.norm_eps)
            queries = kernels.rope(kernels.linear(rows, layer.qkv), heads, self._rotations, paging, cache[index])
            rows = kernels.attend(queries, heads, spec.attention_scale, paging, cache[index])
            if index == spec.layers - 1 and len(batch.wanted) < len(rows):
                # The cache is complete, so from here on only the wanted tokens matter.
                rows, residual = rows[batch.wanted], residual[batch.wanted]
            delta, scale = kernels.linear(rows, layer.attention_output), spec.residual_scale

            rows = kernels.add_norm(residual, delta, scale, layer.expert_norm, spec.norm_eps)
            expert_ids, weights = kernels.gate(rows, layer.gate, spec.top_k)
            handle = experts.dispatch(index, rows, expert_ids, weights)
            shared = self._run_shared(rows, layer.shared) if layer.shared else None
            yield index
            delta = experts.combine(handle)
            if shared is not None:
                delta = delta + shared
        return kernels.add_norm(residual, delta, scale, self._final_norm, spec.norm_eps)

    def logits(self, rows: Tensor) -> Tensor:
        return self.kernels.linear(rows, self._head).div_(self.spec.logit_divisor)

    def _run_shared(self, rows: Tensor, table: ExpertTable) -> Tensor:
        out = torch.empty_like(rows)
        self.kernels.experts(rows, torch.zeros(len(rows), 1, dtype=torch.int32, device=rows.device), table, out)
        return out

    def _load_shared(self, weights: SharedWeights) -> ExpertTable:
        kernels, form = self.kernels, ExpertFormat(self.spec.width, self.spec.shared_width)
        blobs = allocate((1, kernels.expert_bytes(form)), torch.uint8, kernels.device)
        gate, up = self._stack(weights.gated).chunk(2)
        kernels.pack_expert(form, gate, up, read_tensor(weights.down, kernels.dtype), blobs[0])
        return ExpertTable(blobs, allocate((1,), torch.int32, kernels.device), form)

    def _stack(self, projection: Projection) -> Tensor:
        weights = [read_tensor(weight, self.kernels.dtype) for weight in projection.weights]
        return weights[0] if len(weights) == 1 else torch.cat(weights)

    def _load(self, projection: Projection) -> Matrix:
        biases = [read_tensor(extent, torch.float32) for extent in projection.biases]
        return self.kernels.pack(self._stack(projection), torch.cat(biases) if biases else None)

    def _load_norm(self, extent: Extent) -> Tensor:
        return read_tensor(extent, torch.float32).to(self.kernels.device, copy=True)

    def _load_layer(self, weights: LayerWeights) -> _Layer:
        return _Layer(
            attention_norm=self._load_norm(weights.attention_norm),
            qkv=self._load(weights.qkv),
            attention_output=self._load(weights.attention_output),
            expert_norm=self._load_norm(weights.expert_norm),
            gate=self._load(weights.gate),
            shared=self._load_shared(weights.shared) if weights.shared else None,
        )


def _rotations(spec: ModelSpec, positions: int) -> Tensor:
    """RoPE's cosines and sines for every position, computed once so that no batch can change their bits."""
    # The angles are float32, as they were in training.
    frequencies = 1.0 / spec.rope_theta ** (torch.arange(0, spec.head_dim, 2).float() / spec.head_dim)
    angles = (torch.arange(positions).float()[:, None] * frequencies).double()
    return torch.cat([angles.cos().float(), angles.sin().float()], dim=1)
