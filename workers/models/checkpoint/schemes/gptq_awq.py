"""The configs of GPTQModel, AutoGPTQ and AutoAWQ."""

from typing import Any

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import Quantization
from moesaic.workers.models.checkpoint.schemes.scheme import HEADS, Modules, Rule, Scheme, expect, listed, read_group

GPTQ, AWQ = "gptq", "awq"


def read_gptq(config: dict[str, Any]) -> Scheme:
    """`dynamic` maps regular expressions to settings of their own. One after "-:" names modules that are left out."""
    format_key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    expect(config, format_key, ("gptq", "gptq_v2", None))
    expect(config, "is_marlin_format", (False, None))
    expect(config, "pack_dtype", ("int32", None))
    dynamic = config.get("dynamic") or {}
    if not isinstance(dynamic, dict) or not all(isinstance(own or {}, dict) for own in dynamic.values()):
        raise CheckpointError("dynamic in quantization_config must map patterns to settings")
    left_out = [f"re:{pattern[2:]}" for pattern in dynamic if pattern.startswith("-:")]
    ignored = Modules([*left_out, *listed(config, "modules_to_not_convert"), *(() if config.get("lm_head") else HEADS)])
    settings = {
        f"re:{pattern.removeprefix('+:')}": config | (own or {})
        for pattern, own in dynamic.items()
        if not pattern.startswith("-:")
    }
    rules = tuple(
        _gptq_rule(own, Modules([target]), ignored) for target, own in (settings | {"Linear": config}).items()
    )
    return Scheme((GPTQ,), rules, zeros_less_one=config.get(format_key) != "gptq_v2")


def read_awq(config: dict[str, Any]) -> Scheme:
    expect(config, "bits", (4,))
    expect({"version": str(config.get("version") or config.get("format") or "gemm").lower()}, "version", ("gemm",))
    expect(config, "zero_point", (True, None))
    ignored = Modules([*listed(config, "modules_to_not_convert"), *HEADS])
    return Scheme((AWQ,), (Rule(_form(config), Modules(["Linear"]), ignored),))


def _gptq_rule(config: dict[str, Any], targets: Modules, ignored: Modules) -> Rule:
    expect(config, "bits", (4, 8))
    form = _form(config)
    is_shuffled = bool(config.get("desc_act") and form.group and not config.get("static_groups"))
    return Rule(form, targets, ignored, is_shuffled=is_shuffled)


def _form(config: dict[str, Any]) -> Quantization:
    return Quantization(config["bits"], read_group(config), scales="float16", zeros=True)
