"""The `quantization_config` that tells readers of compressed-tensors which modules of a copy are packed, and how."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from moesaic.workers.kernels.formats import Quantization
from moesaic.workers.models.checkpoint.schemes import compressed_tensors
from moesaic.workers.quantization.parts import Forms, Module, Source


def quantization_config(source: Source, forms: Forms) -> dict[str, Any]:
    members: defaultdict[tuple[str, Quantization], list[Module]] = defaultdict(list)
    for part in source.parts:
        for module in filter(forms.__contains__, part.modules):
            members[part.kind, forms[module]].append(module)
    groups = {}
    for (kind, form), modules in members.items():
        is_alone = sum(own == kind for own, _ in members) == 1
        weights = {"type": "int", "num_bits": form.bits, "symmetric": not form.zeros, "dynamic": False}
        groups[kind if is_alone else f"{kind}_{form.name}_group{form.group}"] = {
            "targets": _patterns(modules),
            "weights": weights | {"strategy": "group", "group_size": form.group},
            "format": compressed_tensors.FORMAT,
        }
    plain_experts = [part for part in source.parts if part.kind == "experts" and part.units[0][0] not in forms]
    plain_head = [] if source.head in forms else [source.head.name]
    return {
        "quant_method": compressed_tensors.METHOD,
        "format": compressed_tensors.FORMAT,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [*plain_head, *(_either(_expressions(part.modules)) for part in plain_experts)],
        compressed_tensors.VERSION_KEY: compressed_tensors.VERSION,
        compressed_tensors.ACTIVATIONS_KEY: "int8",
    }


def _patterns(modules: Iterable[Module]) -> list[str]:
    return [f"re:{expression}$" for expression in _expressions(modules)]


def _either(expressions: list[str]) -> str:
    return f"re:({'|'.join(expressions)})$"


def _expressions(modules: Iterable[Module]) -> list[str]:
    """One for each name within a layer. It lists the layers, and covers all experts and both names of a module."""
    layers: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for module in modules:
        for name in (module.name, module.published_name):
            start, layer, end = (*re.split(r"(?<=\.)(\d+)(?=\.)", name, maxsplit=1), "", "")[:3]
            layers[start, re.sub(r"(?<=experts\.)\d+", r"\\d+", end)][layer] = None
    return [
        (f"{start}({'|'.join(own)}){end}" if end else start).replace(".", r"\.") for (start, end), own in layers.items()
    ]
