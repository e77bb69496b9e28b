"""The configs of NVIDIA's Model Optimizer, as they are in hf_quant_config.json or in config.json."""

from collections import defaultdict
from typing import Any

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import NVFP4
from moesaic.workers.models.checkpoint.schemes.scheme import FP8, HEADS, Modules, Rule, Scheme, expect, listed

METHOD = "modelopt"
FILE = "hf_quant_config.json"

_MIXED = "MIXED_PRECISION"
# Each one's form, and the rows that share a scale. What they say of activations and of the KV cache is ignored.
_ALGORITHMS = {"NVFP4": (NVFP4, 1), "W4A16_NVFP4": (NVFP4, 1), "FP8": (FP8, 0), "FP8_PER_CHANNEL_PER_TOKEN": (FP8, 1)}


def read_config(config: dict[str, Any]) -> Scheme:
    config = config["quantization"] if isinstance(config.get("quantization"), dict) else config
    if config.get("quant_algo") is None and config.get("kv_cache_quant_algo"):
        return Scheme()  # the weights are plain
    expect(config, "quant_algo", (*_ALGORITHMS, _MIXED))
    ignored = listed(config, "exclude_modules") + listed(config, "ignore")
    layers = config.get("quantized_layers")
    if config["quant_algo"] != _MIXED:
        layers = {"Linear": config}
        ignored += HEADS
    if not isinstance(layers, dict) or not layers or not all(isinstance(own, dict) for own in layers.values()):
        raise CheckpointError(f"quantization {_MIXED} must give each module's quant_algo in quantized_layers")
    targets = defaultdict(list)
    for module, described in layers.items():
        expect(described, "quant_algo", tuple(_ALGORITHMS))
        form, block_rows = _ALGORITHMS[described["quant_algo"]]
        if form == NVFP4:
            expect(described, "group_size", (NVFP4.group, None))
        targets[form, block_rows].append(module)
    left_out = Modules(ignored)
    rules = tuple(Rule(form, Modules(names), left_out, block_rows) for (form, block_rows), names in targets.items())
    return Scheme((METHOD,), rules, any(rule.form.is_fp8 for rule in rules))
