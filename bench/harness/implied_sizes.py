"""The size of a checkpoint's text weights, from transformers' shapes and each format's definition.

It uses nothing of Moesaic's, so that it can check the planner. Weights that are not quantized take two bytes.
"""

import fnmatch
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion

from bench.harness.transformers_models import model_class

_NOT_TEXT = re.compile(r"vision|visual|audio|mm_projector")
_ROUTED_EXPERT = re.compile(r"\.experts\.")
# Tables, gates, convolutions and biases, which no format quantizes.
_NOT_LINEAR = re.compile(r"embed|conv1d|bias|hc_|\.ape$|\.gate$|\.router(\.proj)?$")
_HEAD = re.compile(r"(^|\.)(lm_)?head$")
_PLAIN_IN_FP8 = re.compile(r"weights_proj|compressor")  # DeepSeek's own code declares these with another dtype

# A function from a matrix's module to its bytes for each weight, with the scales. None means that it is not quantized.
Format = Callable[[str], float | None]


class Sizes(NamedTuple):
    """In bytes."""

    dense: int
    experts: int


def implied_sizes(folder: Path) -> Sizes:
    formats = list(_formats(folder))
    totals = {False: 0.0, True: 0.0}
    for name, shape in _parameters(folder).items():
        module = name.removesuffix(".weight")
        is_linear = len(shape) > 1 and not _NOT_LINEAR.search(module)
        each = next((size for own in formats if (size := own(module))), 2) if is_linear else 2
        totals[bool(_ROUTED_EXPERT.search(name))] += math.prod(shape) * each
    return Sizes(round(totals[False]), round(totals[True]))


def _parameters(folder: Path) -> dict[str, torch.Size]:
    """By the names that the maker's checkpoint has. A tied head is left out."""
    values = json.loads((folder / "config.json").read_text())
    model_type = values.pop("model_type")
    for section in (values, values.get("text_config", {})):
        section.pop("quantization_config", None)
    # transformers knows Kimi K2 only under the name of the family whose code it uses.
    config = AutoConfig.for_model("deepseek_v3" if model_type == "kimi_k2" else model_type, **values)
    with torch.device("meta"):
        model = model_class(config).from_config(config)
    text = {name: tensor for name, tensor in model.named_parameters() if not _NOT_TEXT.search(name)}
    published = revert_weight_conversion(model, text)
    # It gives Kimi K2.5's layers the name that only its vision tower's have.
    return {name.replace(".blocks.", ".layers."): tensor.shape for name, tensor in published.items()}


def _formats(folder: Path) -> Iterator[Format]:
    """The first that quantizes a matrix counts."""
    values = json.loads((folder / "config.json").read_text())
    described = values.get("quantization_config") or values.get("text_config", {}).get("quantization_config") or {}
    method = described.get("quant_method")
    if (other := folder / "hf_quant_config.json").exists():
        yield _modelopt(json.loads(other.read_text())["quantization"])
    elif method == "modelopt":
        yield _modelopt(described)
    if method == "mxfp4" or values.get("expert_dtype") == "fp4":
        yield lambda module: 1 / 2 + 1 / 32 if _ROUTED_EXPERT.search(module) else None
    if method == "fp8":
        yield _fp8(described)
    elif method == "compressed-tensors":
        yield _compressed_tensors(described)
    elif method not in (None, "modelopt", "mxfp4"):
        raise ValueError(f"the size of the format {method} is not known")


def _modelopt(described: dict[str, Any]) -> Format:
    sizes = {"FP8": 1, "NVFP4": 1 / 2 + 1 / 16, "W4A16_NVFP4": 1 / 2 + 1 / 16}
    patterns = described.get("exclude_modules") or described.get("ignore") or []
    excluded = re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")
    listed = {name.removeprefix("model."): entry for name, entry in described.get("quantized_layers", {}).items()}

    def size(module: str) -> float | None:
        if not listed:
            return None if excluded.match(module) or _HEAD.search(module) else sizes[described["quant_algo"]]
        name = module.removeprefix("model.")  # which DeepSeek-V4's names lack
        entry = listed.get(name) or listed.get(re.sub(r"(?<=\.experts)\..*", "", name))
        return sizes[entry["quant_algo"]] if entry else None

    return size


def _fp8(described: dict[str, Any]) -> Format:
    left_out = tuple(f".{name}" for name in described.get("modules_to_not_convert") or ())
    scale_bytes = 4 / math.prod(described["weight_block_size"])

    def size(module: str) -> float | None:
        is_plain = f".{module}".endswith(left_out) or _HEAD.search(module) or _PLAIN_IN_FP8.search(module)
        return None if is_plain else 1 + scale_bytes

    return size


def _compressed_tensors(described: dict[str, Any]) -> Format:
    [group] = described["config_groups"].values()
    weights = group["weights"]
    patterns = [own[3:] if own.startswith("re:") else rf"(.*\.)?{re.escape(own)}$" for own in described["ignore"]]
    ignored = re.compile("|".join(patterns) or "(?!)")
    scale_bytes = 2 if weights["type"] == "int" else 1
    each = weights["num_bits"] / 8 + scale_bytes / (weights.get("group_size") or math.inf)
    return lambda module: None if ignored.match(module) else each
