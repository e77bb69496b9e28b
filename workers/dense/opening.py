"""Giving a worker's dense weights their budgets, and a ring if they need one."""

import logging

import torch

from moesaic.protos.contracts.settings import AttentionSettings, WorkerSettings
from moesaic.protos.errors import ConfigError
from moesaic.protos.process.logs import log_warning
from moesaic.protos.wording import counted
from moesaic.workers import footprint
from moesaic.workers.dense.copies import Copies
from moesaic.workers.dense.packed_layer import PackedLayer
from moesaic.workers.dense.ring import Ring
from moesaic.workers.experts.disk_cache.places import open_place
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.models.layers.layer import Layer
from moesaic.workers.models.layers.loader import Loader
from moesaic.workers.models.model import Model
from moesaic.workers.weight_sizes import WeightSizes

logger = logging.getLogger(__name__)

SUBFOLDER = "packed-dense"


def open_ring(
    model: Model, kernels: Kernels, settings: WorkerSettings, attention: AttentionSettings, has_experts: bool
) -> Ring | None:
    """Open a ring for the layers that stream, or return None if all the dense weights fit.

    With `has_experts`, the worker will load routed experts too.
    """
    weights = WeightSizes.exact(model.spec, model.weights, settings.dtype)
    is_gpu = kernels.device.type == "cuda"
    budget_bytes = attention.weights_bytes
    if budget_bytes is None and is_gpu:
        budget_bytes = _gpu_budget(model, weights, attention, has_experts, settings.hbm_bytes)
    if budget_bytes is None or budget_bytes >= weights.dense_bytes:
        return None
    sizes = packed_sizes(model, kernels, weights)
    chosen = weights.as_packed(sizes).residency(budget_bytes)
    if (taken_bytes := chosen.taken_bytes) > budget_bytes:
        raise ConfigError(
            f"attention.weights is {counted(budget_bytes, 'byte')}, and these kernels need {taken_bytes:,}"
        )
    if not chosen.streamed:
        return None
    dram_bytes = 0
    if is_gpu:
        shared_bytes = settings.dram_bytes if has_experts else None
        dram_bytes = footprint.dense_dram_budget(weights, shared_bytes, attention.spare_dram_bytes)
    folder = None
    if dram_bytes < chosen.streamed_bytes:
        folder = open_place(model, kernels, settings.disk_cache, SUBFOLDER, "Dense layers")
    ring = Ring(kernels, {layer: sizes[layer] for layer in chosen.streamed}, Copies(kernels.device, folder), dram_bytes)
    ring.status.budget_bytes = budget_bytes
    ring.status.resident_bytes = taken_bytes
    log_warning(logger, "dense layers are read in every step", layers=len(chosen.streamed), bytes=chosen.streamed_bytes)
    return ring


def _gpu_budget(
    model: Model, weights: WeightSizes, attention: AttentionSettings, has_experts: bool, hbm_bytes: int | None = None
) -> int | None:
    """The dense weights' budget, from the GPU's free memory.

    An automatic KV cache may give up part of its room, unless experts with an automatic budget share the GPU.
    """
    free_bytes = torch.cuda.mem_get_info()[0] - footprint.GPU_WORKING_BYTES - attention.drafting_bytes
    if has_experts:
        free_bytes -= 2 * footprint.min_expert_budget("hbm", weights)  # since a tier takes only a part of what is free
    room_bytes = footprint.attention_room(model.spec, attention)
    if not attention.kv_cache_may_shrink or (has_experts and hbm_bytes is None):
        return footprint.dense_budget(weights, free_bytes - room_bytes)
    return footprint.dense_budget(weights, free_bytes, room_bytes)


def packed_sizes(model: Model, kernels: Kernels, weights: WeightSizes) -> tuple[int, ...]:
    """Each layer's size once it is packed. Kernels may pad a matrix, so one layer of each kind is packed to see."""
    kinds = list(zip(model.spec.layers, weights.layer_bytes, strict=True))
    sizes = {}
    for first in set(map(kinds.index, kinds)):
        packed = PackedLayer()
        Layer(model.weights.layers[first], Loader(kernels, max_positions=1).keeping(packed.keep), moe_index=0)
        sizes[first] = packed.size_bytes
    return tuple(sizes[kinds.index(kind)] for kind in kinds)
