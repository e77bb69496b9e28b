"""Tiny random checkpoints of the dense families."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import randomize
from tests.support.tokenizers import BOS, EOS, byte_level, write_tokenizer

_COMMON = {"vocab_size": 271, "hidden_size": 72, "intermediate_size": 107, "num_hidden_layers": 3, "rms_norm_eps": 1e-2}
_COMMON |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 4096}
_COMMON |= {"bos_token_id": BOS, "eos_token_id": EOS}
_LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 700.0, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_CONFIGS = {"llama": {"rope_parameters": _LLAMA3_ROPE}, "qwen3": {"head_dim": 24}}


def write_dense(folder, model_type="llama", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(_COMMON | _CONFIGS[model_type] | changes)))
    randomize(AutoModelForCausalLM.from_config(config)).to(dtype).save_pretrained(folder)
    # Published configs have the older spelling.
    values = json.loads((folder / "config.json").read_text())
    rope = values.pop("rope_parameters")
    values |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": None if rope["rope_type"] == "default" else rope}
    (folder / "config.json").write_text(json.dumps(values))
    return write_tokenizer(folder, byte_level())
