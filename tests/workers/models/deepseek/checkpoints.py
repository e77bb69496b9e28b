"""Tiny random checkpoints of DeepSeek's later models and their relatives, in the forms that their makers publish."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import randomize
from tests.support.tokenizers import BOS, EOS, byte_level, write_tokenizer

COMMON = {"vocab_size": 271, "hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 6, "rms_norm_eps": 1e-2}
COMMON |= {"max_position_embeddings": 512, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
COMMON |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "routed_scaling_factor": 2.5}
LATENT = COMMON | {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
LATENT |= {"v_head_dim": 32, "num_key_value_heads": 6, "intermediate_size": 160, "n_group": 1, "topk_group": 1}
YARN = {"rope_type": "yarn", "rope_theta": 700.0, "factor": 16.0, "original_max_position_embeddings": 32}


def write_model(folder, model_type, values, **save_options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(values)))
    randomize(AutoModelForCausalLM.from_config(config)).save_pretrained(folder, **save_options)
    return write_tokenizer(folder, byte_level())


def read_tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def write_tensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
