"""Published models' dimensions, on Granite's architecture, with random weights."""

from pathlib import Path
from typing import Any

import torch
import transformers

from bench.harness.device import DEVICE, ON_GPU

_NAMES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "num_local_experts",
    "num_experts_per_tok",
    "intermediate_size",
)
_SHAPES = {
    "granite": (49155, 1024, 24, 16, 8, 64, 32, 8, 512),
    "qwen3-30b-a3b": (151936, 2048, 48, 32, 4, 128, 128, 8, 768),
}
_TOY = (256, 32, 2, 4, 2, 8, 8, 2, 32)
SHAPES = list(_SHAPES)


def config_of(shape: str, **changes: int) -> Any:
    values: dict[str, Any] = dict(zip(_NAMES, _SHAPES[shape] if ON_GPU else _TOY, strict=True)) | changes
    return transformers.GraniteMoeConfig(**values, attention_multiplier=values["head_dim"] ** -0.5)


def random_model(config: Any) -> Any:
    torch.manual_seed(0)
    factory: Any = transformers.AutoModelForCausalLM
    with DEVICE:
        return factory.from_config(config, dtype=torch.bfloat16).eval()


def write_checkpoint(folder: Path, config: Any) -> Path:
    random_model(config).save_pretrained(folder)
    return folder
