"""Tiny random checkpoints of DeepSeek's later models and their relatives, in the forms that their makers publish."""

import json
import re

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


# So many heads are seldom all negative for a key. That would give a score of 0, and transformers has no rule for ties.
_INDEXER = {"index_n_heads": 20, "index_head_dim": 32, "index_topk": 24}
_V32 = LATENT | _INDEXER | {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
_V32 |= {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}}
_GLM = LATENT | _INDEXER | {"first_k_dense_replace": 1, "num_hidden_layers": 4}
_GLM |= {"indexer_types": ["full", "shared", "full", "shared"]}
# The keys of the published config.json, few of which transformers saves.
_V4 = COMMON | _INDEXER | {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4, 0], "num_hash_layers": 2}
_V4 |= {"head_dim": 96, "qk_rope_head_dim": 12, "q_lora_rank": 32, "o_groups": 3, "o_lora_rank": 32, "index_topk": 9}
_V4 |= {"sliding_window": 21, "swiglu_limit": 1.2, "hc_eps": 1e-3, "hc_sinkhorn_iters": 5, "num_key_value_heads": 1}
_V4 |= {"rope_theta": 300, "compress_rope_theta": 900, "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc"}
_V4 |= {"rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 32}}
SPARSE = {"deepseek_v32": _V32, "glm_moe_dsa": _GLM, "deepseek_v4": _V4}
# From what transformers makes of V4's published names to those themselves.
_V4_RENAMES = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc_": "hc_head_", r"attn\.norm": "attn.kv_norm"}


def write_sparse(folder, model_type, names="published", base=None, **changes):
    """`names` may also be "converted back" or "transformers", which are the two ways in which transformers saves."""
    values = (base or SPARSE[model_type]) | changes
    write_model(folder, model_type, values, save_original_format=names != "transformers")
    tensors = read_tensors(folder)
    for name in [name for name in tensors if name.endswith("tid2eid")]:
        experts = torch.rand(values["vocab_size"], values["n_routed_experts"]).argsort(1)
        tensors[name] = experts[:, : values["num_experts_per_tok"]].contiguous()
    if names == "published":
        (folder / "config.json").write_text(json.dumps(values | {"model_type": model_type}))
        if model_type == "deepseek_v4":
            for pattern, replacement in _V4_RENAMES.items():
                tensors = {re.sub(pattern, replacement, name): own for name, own in tensors.items()}
            tensors["mtp.0.e_proj.weight"] = torch.full((96, 96), torch.nan)
        else:
            tensors[f"model.layers.{values['num_hidden_layers']}.eh_proj.weight"] = torch.full((96, 192), torch.nan)
    write_tensors(folder, tensors)
    return folder
