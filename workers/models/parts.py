"""The parts of a layer, loaded for one kernel set. Dimensions are as in `kernels.interface`."""

import functools
import math

import torch
from torch import Tensor

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.kernels.formats import Routing
from moesaic.workers.kernels.interface import ExpertTable, Heads, Kernels, Matrix, Paging, Quantized
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.read_tensors import read_expert, read_tensor
from moesaic.workers.models.checkpoint.weight_map import ExpertWeights, GroupedWeights, LatentWeights, Projection
from moesaic.workers.models.spec import GroupedAttention, LatentAttention, Rope

_LATENT_EPS = 1e-6  # whatever the model's other norms have
_ALWAYS = Routing(top_k=1, sigmoid=True, normalizes=False)


def load_matrix(kernels: Kernels, projection: Projection) -> Matrix:
    quantization, inputs = projection.quantization, projection.weights[0].shape[1]
    weights = [read_tensor(weight, kernels.dtype, bool(quantization)) for weight in projection.weights]
    biases = [read_tensor(bias, torch.float32) for bias in projection.biases]
    weight, bias = weights[0] if len(weights) == 1 else torch.cat(weights), torch.cat(biases) if biases else None
    return kernels.pack(weight, bias, 1, Quantized(inputs, quantization) if quantization else None)


def load_vector(kernels: Kernels, extent: Extent) -> Tensor:
    return read_tensor(extent, torch.float32).to(kernels.device, copy=True)


def rotations(rope: Rope, positions: int) -> Tensor:
    """RoPE's cosines and sines for every position, computed once so that no batch can change their bits."""
    periods = rope.theta ** (torch.arange(0, rope.dim, 2).float() / rope.dim)
    frequencies, amplitude = 1.0 / periods, 1.0
    if yarn := rope.yarn:  # slow elements are stretched, fast ones are not, and a ramp lies between

        def element(turns: float) -> float:
            return rope.dim * math.log(yarn.original_positions / (2 * math.pi * turns)) / (2 * math.log(rope.theta))

        low, high = element(yarn.beta_fast), element(yarn.beta_slow)
        low, high = (math.floor(low), math.ceil(high)) if yarn.truncates else (low, high)
        low, high = max(low, 0), min(high, rope.dim - 1)
        kept = 1 - ((torch.arange(rope.dim // 2) - low) / (high - low or 0.001)).clamp(0, 1)
        frequencies, amplitude = 1.0 / (yarn.factor * periods) * (1 - kept) + frequencies * kept, yarn.amplitude
    angles = (torch.arange(positions).float()[:, None] * frequencies).double()  # float32, as they were in training
    return torch.cat([(angles.cos() * amplitude).float(), (angles.sin() * amplitude).float()], dim=1)


def block_shape(kernels: Kernels, spec: GroupedAttention | LatentAttention) -> tuple[int, ...]:
    if isinstance(spec, LatentAttention):
        return BLOCK_TOKENS, spec.cached_elements
    return kernels.block_shape(Heads(spec.query_heads, spec.kv_heads, spec.head_dim))


class Grouped:
    def __init__(
        self, kernels: Kernels, spec: GroupedAttention, weights: GroupedWeights, eps: float, window: int
    ) -> None:
        self.output = load_matrix(kernels, weights.output)
        self._kernels, self._spec, self._eps = kernels, spec, eps
        self._heads = Heads(spec.query_heads, spec.kv_heads, spec.head_dim, window)
        self._qkv = load_matrix(kernels, weights.qkv)
        self._norms = [load_vector(kernels, norm) for norm in weights.norms]
        self._sinks = load_vector(kernels, weights.sinks) if weights.sinks else None

    def attend(self, rows: Tensor, rotations: Tensor, paging: Paging, cache: Tensor) -> Tensor:
        kernels, heads = self._kernels, self._heads
        qkv = kernels.linear(rows, self._qkv)
        if self._norms or self._spec.clip:
            kernels.norm_heads(qkv, heads, self._norms, self._eps, self._spec.clip)
        queries = kernels.rope(qkv, heads, rotations, paging, cache)
        return kernels.attend(queries, heads, self._spec.scale, paging, cache, self._sinks)


class Latent:
    """In the absorbed form, for prefill too: a head's key matrix goes into its query, and its value matrix comes
    after the attention, so no key or value is ever expanded.
    """

    def __init__(self, kernels: Kernels, spec: LatentAttention, weights: LatentWeights) -> None:
        self.output = load_matrix(kernels, weights.output)
        self._kernels, self._spec, down = kernels, spec, weights.query_down
        self._query_down = (load_matrix(kernels, down[0]), load_vector(kernels, down[1])) if down else None
        self._plain_queries = load_matrix(kernels, weights.plain_queries)
        self._rotary_queries = load_matrix(kernels, weights.rotary_queries)
        self._latent, self._norm = load_matrix(kernels, weights.latent), load_vector(kernels, weights.latent_norm)
        expansion = read_tensor(weights.expansion, kernels.dtype).view(spec.query_heads, -1, spec.rank)
        keys, values = expansion.tensor_split([spec.plain_dim], dim=1)
        self._keys, self._values = (
            kernels.pack(own.contiguous().flatten(0, 1), None, spec.query_heads) for own in (keys.mT, values)
        )

    def attend(self, rows: Tensor, rotations: Tensor, paging: Paging, cache: Tensor) -> Tensor:
        kernels, source = self._kernels, rows
        if self._query_down:
            narrow = kernels.linear(rows, self._query_down[0])
            source = kernels.add_norm(narrow, narrow, 0.0, self._query_down[1], _LATENT_EPS)
        absorbed = kernels.linear(kernels.linear(source, self._plain_queries, True), self._keys, True)
        queries, latents = kernels.linear(source, self._rotary_queries), kernels.linear(rows, self._latent)
        rotated = kernels.rope_latent(queries, latents, self._norm, _LATENT_EPS, rotations, paging, cache)
        absorbed, rotated = (own.view(len(rows), self._spec.query_heads, -1) for own in (absorbed, rotated))
        return kernels.linear(
            kernels.attend_latent(absorbed, rotated, self._spec.scale, paging, cache), self._values, True
        )


class Shared:
    """An expert that every token uses."""

    def __init__(self, kernels: Kernels, weights: ExpertWeights, gate: Projection | None) -> None:
        self._kernels, self._gate = kernels, load_matrix(kernels, gate) if gate else None
        blobs = allocate((1, kernels.expert_bytes(weights.format)), torch.uint8, kernels.device)
        kernels.pack_expert(weights.format, read_expert(weights, kernels.dtype), blobs[0])
        self._table = ExpertTable(blobs, allocate((1,), torch.int32, kernels.device), weights.format)

    def run(self, rows: Tensor) -> Tensor:
        kernels, count = self._kernels, len(rows)
        ids, order, weights = (own[:count] for own in _sole_choices(1 << count.bit_length(), kernels.device))
        kernels.experts(rows, ids, self._table, out := kernels.new_rows(*rows.shape))
        return kernels.combine(out, order, kernels.gate(rows, self._gate, _ALWAYS)[1] if self._gate else weights)


@functools.cache  # for good, since recorded calls keep their addresses
def _sole_choices(count: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    order = torch.arange(count, dtype=torch.int32, device=device)[:, None]
    return torch.zeros_like(order), order, torch.ones(count, 1, device=device)
