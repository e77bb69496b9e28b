"""The configs of the compressed-tensors library, with weights in int4, int8, FP8, NVFP4 or MXFP4."""

from typing import Any

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import MXFP4, NVFP4, Quantization, ScaleType
from moesaic.workers.models.checkpoint.schemes.scheme import (
    FP8,
    Modules,
    Rule,
    Scheme,
    expect,
    listed,
    read_block,
    read_group,
)

METHOD = "compressed-tensors"
FORMAT = "pack-quantized"
VERSION_KEY = "moesaic_format_version"  # in the config that `moesaic convert` writes; other readers ignore it
VERSION = 1
ACTIVATIONS_KEY = "moesaic_activations"  # also in that config, unless the rows are to stay as they are

_FP8_FORMAT = "float-quantized"
_FP4_FORMS = {"nvfp4-pack-quantized": NVFP4, "mxfp4-pack-quantized": MXFP4}
_FLOATS: dict[str, tuple[object, ...]] = {"type": ("float",), "symmetric": (True, None)}
# What each format's `weights` may say.
_CHOICES: dict[str, dict[str, tuple[object, ...]]] = {
    FORMAT: {
        "type": ("int", None),
        "num_bits": (4, 8, None),
        "strategy": ("group", "channel", None),
        "actorder": ("weight", "static", "group", "dynamic", True, False, None),
    },
    _FP8_FORMAT: _FLOATS | {"num_bits": (8, None), "strategy": ("channel", "tensor", "block")},
    **{name: _FLOATS | {"num_bits": (4,), "group_size": (form.group,)} for name, form in _FP4_FORMS.items()},
}


def read_config(config: dict[str, Any], scales: ScaleType) -> Scheme:
    """`scales` is the model's dtype, which the scales of integers have."""
    if config.get(VERSION_KEY, VERSION) != VERSION:
        raise CheckpointError(f"the checkpoint has format version {config[VERSION_KEY]}, which needs a later Moesaic")
    expect(config, "quantization_status", ("compressed", None))
    for key in ("kv_cache_scheme", "transform_config", "moe_sparsity_config"):
        expect(config, key, (None, {}))
    if isinstance(sparsity := config.get("sparsity_config"), dict):
        expect(sparsity, "format", ("dense", None))
    named = config.get("config_groups")
    groups = list(named.values()) if isinstance(named, dict) else []
    if not groups or not all(isinstance(own, dict) and isinstance(own.get("weights"), dict) for own in groups):
        raise CheckpointError("quantization_config must spell out `weights` in each of its config_groups")
    ignored = Modules(listed(config, "ignore"))
    rules = [_read_group(config, group, ignored, scales) for group in groups]
    by_class = [rule for rule, group in zip(rules, groups, strict=True) if "Linear" in listed(group, "targets")]
    by_name = [rule for rule in rules if rule not in by_class]  # the library tries these first
    expect(config, ACTIVATIONS_KEY, ("int8", None))
    prefers_int8_rows = config.get(ACTIVATIONS_KEY) == "int8"
    return Scheme((METHOD,), (*by_name, *by_class), rules[0].form.is_fp8, prefers_int8_rows=prefers_int8_rows)


def _read_group(config: dict[str, Any], group: dict[str, Any], ignored: Modules, scales: ScaleType) -> Rule:
    described = group if group.get("format") else config
    expect(described, "format", tuple(_CHOICES))
    name, weights = described["format"], group["weights"]
    # Weights in floats do not depend on how their rows would be rounded.
    for key in ("input_activations", "output_activations") if name == FORMAT else ("output_activations",):
        expect(group, key, (None,))
    for key, choices in _CHOICES[name].items():
        expect(weights, key, choices)
    targets = Modules(listed(group, "targets"))
    if name in _FP4_FORMS:
        return Rule(_FP4_FORMS[name], targets, ignored)
    if name == FORMAT:
        has_zeros = weights.get("symmetric") is False
        form = Quantization(weights.get("num_bits") or 8, read_group(weights), scales=scales, zeros=has_zeros)
        return Rule(form, targets, ignored, is_shuffled=weights.get("actorder") in ("group", "dynamic", True))
    if weights["strategy"] == "block":
        rows, columns = read_block(weights, "block_structure")
        return Rule(FP8._replace(group=columns), targets, ignored, rows)
    return Rule(FP8, targets, ignored, 1 if weights["strategy"] == "channel" else 0)
