"""Tiny models with memory tables, and budgets that leave them a part of those. It needs no router."""

import functools

import torch

from moesaic.cluster.policies.expert_placement import even_loads, place_experts
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.models.model import open_model
from moesaic.workers.weight_sizes import WeightSizes
from tests.support.hybrid_families import write_hybrid
from tests.support.lasting_folders import lasting_folder
from tests.support.ultramem import write_ultramem

WITH_EXPERTS = "n-grams"
WRITERS = {
    WITH_EXPERTS: lambda folder: write_hybrid(folder, "qwen4_moe"),
    "ultramem v1": lambda folder: write_ultramem(folder, "v1"),
    "ultramem v2": lambda folder: write_ultramem(folder, "v2"),
}


@functools.cache
def model(kind):
    return WRITERS[kind](lasting_folder(kind))


def budget(folder, tables_share, workers=1, kernels=None):
    """For each of so many workers: all its experts, and that share of its tables."""
    opened = open_model(folder)
    kernels = kernels or load_kernels("auto", torch.float32, 1)
    sizes = WeightSizes.exact(opened.spec, opened.weights, str(kernels.dtype).removeprefix("torch."))
    experts = sum(kernels.expert_bytes(layer.expert_format) for layer in opened.weights.moe_layers)
    return int(experts * opened.spec.experts + tables_share * sizes.all_tables_bytes) // workers


def placement_on(folder, names, copies=1, current=None):
    spec = open_model(folder).spec
    loads = even_loads(spec.moe_layer_count, spec.experts, [table.sections for table in spec.memory_tables])
    return place_experts(dict.fromkeys(names, ""), loads, copies, current)
