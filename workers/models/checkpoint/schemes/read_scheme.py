"""Reading a checkpoint's quantization from config.json and hf_quant_config.json."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from moesaic.protos.contracts.checkpoint_files import read_json
from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import MXFP4, ScaleType
from moesaic.workers.models.checkpoint.schemes import compressed_tensors, gptq_awq, modelopt
from moesaic.workers.models.checkpoint.schemes.scheme import (
    FP8,
    HEADS,
    Modules,
    Rule,
    Scheme,
    expect,
    listed,
    read_block,
)

_METHODS = ("fp8", "mxfp4", compressed_tensors.METHOD, modelopt.METHOD, gptq_awq.GPTQ, gptq_awq.AWQ)
_SCALE_TYPES: dict[str, ScaleType] = {"float32": "float32", "float16": "float16"}


def read_scheme(folder: Path, values: Mapping[str, Any]) -> Scheme:
    """The checkpoint's quantization, or an error if it is not supported. `values` are config.json's.

    Model Optimizer may have quantized some modules again. Its rules then come before those of the first method.
    """
    config = values.get("quantization_config") or {}
    if not isinstance(config, dict):
        raise _unsupported(config)
    is_modelopt = "quant_algo" in config or str(config.get("quant_method")).startswith(modelopt.METHOD)
    if (folder / modelopt.FILE).exists():
        try:
            outer = modelopt.read_config(read_json(folder / modelopt.FILE))
        except CheckpointError as error:
            raise CheckpointError(str(error).replace("quantization_config", modelopt.FILE)) from None
    else:
        outer = modelopt.read_config(config) if is_modelopt else Scheme()
    if not config or (is_modelopt and config.get("quant_method") != "fp8"):
        return outer
    inner = _read_method(config, values)
    return replace(
        inner,
        methods=inner.methods + outer.methods,
        rules=outer.rules + inner.rules,
        is_fp8=inner.is_fp8 or outer.is_fp8,
    )


def _read_method(config: dict[str, Any], values: Mapping[str, Any]) -> Scheme:
    match config.get("quant_method"):
        case "fp8":
            return _read_fp8(config, has_fp4_experts=values.get("expert_dtype") == "fp4")
        case "mxfp4":
            return Scheme(("mxfp4",), (Rule(MXFP4, Modules(["experts"]), Modules()),))
        case compressed_tensors.METHOD:
            dtype = str(values.get("dtype", values.get("torch_dtype")))
            return compressed_tensors.read_config(config, _SCALE_TYPES.get(dtype, "bfloat16"))
        case gptq_awq.GPTQ:
            return gptq_awq.read_gptq(config)
        case gptq_awq.AWQ:
            return gptq_awq.read_awq(config)
    raise _unsupported(config.get("quant_method") or config)


def _read_fp8(config: dict[str, Any], has_fp4_experts: bool) -> Scheme:
    """Without a block size, each matrix has one scale."""
    expect(config, "fmt", ("e4m3", "float8_e4m3fn", None))
    expect(config, "scale_fmt", ("float", "ue8m0", None))
    rows, columns = read_block(config, "weight_block_size") if config.get("weight_block_size") else (0, 0)
    ignored = Modules([*listed(config, "modules_to_not_convert"), *listed(config, "ignored_layers"), *HEADS])
    experts = [Rule(MXFP4, Modules(["experts"]), ignored)] if has_fp4_experts else []
    return Scheme(("fp8",), (*experts, Rule(FP8._replace(group=columns), Modules(["Linear"]), ignored, rows)), True)


def _unsupported(method: object) -> CheckpointError:
    return CheckpointError(f"quantization '{method}' is not supported; supported: {', '.join(_METHODS)}")
