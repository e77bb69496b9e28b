"""Quantizing experts layer by layer, with or without calibration. Only a few experts are in memory at a time."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor, int32
from torch.nn.functional import silu

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for
from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import Quantization
from moesaic.workers.kernels.interface import Kernels, Paging
from moesaic.workers.models.checkpoint.read_tensors import DTYPES, read_tensor
from moesaic.workers.models.decoder import Batch, Decoder
from moesaic.workers.models.layers.experts_interface import ExpertCall, Waits
from moesaic.workers.models.layers.pauses import finish
from moesaic.workers.models.model import Model
from moesaic.workers.quantization.rounding import Rounded, round_calibrated, round_symmetrically

_STACK_ELEMENTS = 1 << 24  # experts are rounded together, since each step of the rounding is small
_PRIOR_ROWS = 256  # the layer's statistics are mixed into each expert's with the weight of this many rows

# Takes a layer, an expert, and its gate, up and down matrices.
Emit: TypeAlias = Callable[[int, int, tuple[Rounded, ...]], None]


@dataclass(frozen=True)
class Job:
    """Which layers of a model to quantize, how, and where the results go."""

    model: Model
    quantization: Quantization
    layers: Collection[int]
    emit: Emit

    def stacks(self, layer: int) -> Iterator[tuple[range, Tensor, Tensor]]:
        """Yield a few experts at a time: their ids, their gate and up matrices [E, 2I, W] and their down matrices."""
        spec = self.model.spec
        experts = self.model.weights.moe_layers[layer].experts
        size = max(_STACK_ELEMENTS // (3 * spec.width * spec.expert_width), 1)
        for start in range(0, spec.experts, size):
            ids = range(start, min(start + size, spec.experts))
            gate, up, down = (
                torch.stack([read_tensor(experts[e].matrices[i], torch.float32) for e in ids]) for i in range(3)
            )
            if not (gate.sum() + up.sum() + down.sum()).isfinite():
                raise CheckpointError(f"the experts of layer {layer} have weights that are not finite")
            yield ids, torch.cat([gate, up], dim=1), down

    @property
    def scale_dtype(self) -> torch.dtype:
        return DTYPES[self.model.weights.embedding.dtype]

    def emit_stack(self, layer: int, ids: range, gated: Rounded, down: Rounded) -> None:
        inner = self.model.spec.expert_width
        for index, expert in enumerate(ids):
            parts = (gated, slice(inner)), (gated, slice(inner, None)), (down, slice(None))
            self.emit(layer, expert, tuple(Rounded._make(t if t is None else t[index, r] for t in s) for s, r in parts))


def quantize_plainly(job: Job) -> None:
    for layer in job.layers:
        for ids, *matrices in job.stacks(layer):
            job.emit_stack(layer, ids, *(round_symmetrically(m, job.quantization, job.scale_dtype) for m in matrices))


def quantize_calibrated(job: Job, kernels: Kernels, texts: list[list[int]]) -> None:
    """Runs the model over texts of one length. Each layer is calibrated on what the quantized layers before it give."""
    spec = job.model.spec
    count, length = len(texts), len(texts[0])
    decoder = Decoder(job.model, kernels, length, streaming=True)
    blocks = torch.arange(count * blocks_for(length), dtype=int32).view(count, -1)
    positions = torch.arange(length, dtype=int32)
    tokens = torch.arange(count * length + 1, dtype=int32)
    slots = blocks[:, :1] * BLOCK_TOKENS + positions
    paging = Paging(positions.repeat(count), slots.flatten(), tokens[::length].contiguous(), tokens[:count], blocks)
    sizes = spec.cache.pool_sizes(blocks.numel())
    # No layer reads its cache again, so the layers that are alike share one.
    alike = {layer.mixer: own for layer, own in zip(spec.layers, decoder.new_caches(sizes), strict=True)}
    batch = Batch(torch.tensor(texts, dtype=int32).flatten(), [paging] * len(spec.cache.groups), tokens[:-1])
    finish(decoder.forward(batch, [alike[layer.mixer] for layer in spec.layers], _Calibration(job)))


class _Calibration:
    """Stands in for the experts, and quantizes each for the rows that reach it."""

    is_local = is_recordable = False
    can_record = False
    waits_on_device = False
    generation = changes = 0

    def __init__(self, job: Job) -> None:
        self.waits = Waits()
        self._job = job

    def dispatch(self, layer: int, rows: Tensor, expert_ids: Tensor, weights: Tensor) -> ExpertCall:
        job = self._job
        rows = rows.float()
        total = torch.zeros_like(rows)
        prior = rows.T @ rows * (_PRIOR_ROWS / len(rows) * weights.square().mean())
        for ids, gated, down in job.stacks(layer):
            routed = [torch.nonzero(expert_ids == expert, as_tuple=True) for expert in ids]
            shares = [weights[pair][:, None] for pair in routed]  # an error counts as much as the row's weight
            if layer in job.layers:
                moments = [_moments(rows[pair[0]] * share) for pair, share in zip(routed, shares, strict=True)]
                first = round_calibrated(gated, torch.stack(moments) + prior, job.quantization, job.scale_dtype)
                gated = first.values
            hidden = []
            for (tokens, _), share, matrix in zip(routed, shares, gated, strict=True):
                gate, up = (rows[tokens] @ matrix.T).chunk(2, dim=1)
                hidden.append(silu(gate).mul_(up).mul_(share))
            if layer in job.layers:
                moments = [_with_flat_prior(_moments(own), len(own)) for own in hidden]
                second = round_calibrated(down, torch.stack(moments), job.quantization, job.scale_dtype)
                down = second.values
                job.emit_stack(layer, ids, first, second)
            for (tokens, _), own, matrix in zip(routed, hidden, down, strict=True):
                total.index_add_(0, tokens, own @ matrix.T)
        return ExpertCall(start=lambda: None, wait=lambda: None, combine=lambda: total)


def _moments(rows: Tensor) -> Tensor:
    return rows.T @ rows


def _with_flat_prior(moments: Tensor, rows: int) -> Tensor:
    """Experts' hidden elements are unrelated, so the prior for the down matrix is only their typical size."""
    moments.diagonal().add_(moments.diagonal().median() * _PRIOR_ROWS / max(rows, 1))
    return moments
