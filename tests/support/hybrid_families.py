"""Tiny random checkpoints of the families with recurrent layers or with vision towers, as their makers publish them."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoConfig

from bench.harness.transformers_models import model_class
from tests.support.checkpoints import edit_json, randomize
from tests.support.tokenizers import BOS, EOS, byte_level, write_tokenizer

_COMMON = {"vocab_size": 271, "hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 24}
_COMMON |= {"max_position_embeddings": 512, "intermediate_size": 64}
_COMMON |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
_USUAL = _COMMON | {"num_hidden_layers": 4, "rms_norm_eps": 1e-2}
_QWEN = _USUAL | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 43}
_DELTA = _QWEN | {"shared_expert_intermediate_size": 50, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 12, "linear_value_head_dim": 20}
_DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"]}
_THREE_AXES = {"rope_type": "default", "rope_theta": 700.0, "mrope_interleaved": True}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_TOWER = _TOWER | {
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 96,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
_QWEN4 = _DELTA | {"head_dim": 32, "hc_lowrank": 10, "ngram_vocab_size_base": 500, "split_ngram_parts": 5}
# With few index heads, several runs would score exactly 0, and transformers does not say which of those it takes.
_QWEN4 |= {"indexer_n_heads": 14, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 24}
_QWEN4 |= {"rope_parameters": _THREE_AXES | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}}
_QWEN4_EXP = _QWEN4 | {"indexer_compress_ratio": 4, "output_gate_type": "sigmoid", "ple_layer_ids": [3]}
_QWEN4_MOE = _QWEN4 | {"indexer_compress_ratio": 2, "hc_count": 3, "attention_bias": True, "norm_topk_prob": False}
_QWEN4_MOE |= {"ple_layer_ids": [4, 1], "ngram_size": 4, "heads_per_ngram": 3, "ple_embed_dim": 45, "seed": 5}
_QWEN4_MOE |= {"ple_conv_kernel_size": 6, "eos_token_id": [EOS, 3]}
_GEMMA_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
_GEMMA = _USUAL | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 43}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 21, "attention_k_eq_v": True}
_GEMMA |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0, "pad_token_id": 0}
_GEMMA_HEADS = {"global_head_dim": 48, "num_global_key_value_heads": 3}
_NEMOTRON = _COMMON | {"hybrid_override_pattern": "MEM*E-ME", "layer_norm_epsilon": 1e-2, "chunk_size": 16}
_NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 10, "n_groups": 2, "ssm_state_size": 12}
_NEMOTRON |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "routed_scaling_factor": 1.5}
_NEMOTRON |= {"moe_intermediate_size": 43, "moe_shared_expert_intermediate_size": 50}

# Each one's settings for text, and those of its vision tower.
CONFIGS = {
    "qwen3_5_moe": (
        _DELTA | {"rope_parameters": _THREE_AXES | {"mrope_section": [1, 1, 1], "partial_rotary_factor": 0.25}},
        _QWEN_TOWER,
    ),
    "qwen3_next": (_DELTA | {"attention_bias": True, "linear_conv_kernel_dim": 3}, None),
    "qwen4_exp": (_QWEN4_EXP, _QWEN_TOWER),
    "qwen4_moe": (_QWEN4_MOE, _QWEN_TOWER),
    "nemotron_h": (_NEMOTRON, None),
    "nemotron_h latent": (_NEMOTRON | {"moe_latent_size": 32}, None),
    "gemma4": (_GEMMA | _GEMMA_HEADS, _GEMMA_TOWER | {"position_embedding_size": 4}),
    "qwen3_vl_moe": (
        _QWEN | {"rope_parameters": _THREE_AXES | {"mrope_section": [4, 4, 4]}},
        _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "minimax_m2": (_USUAL | {"num_local_experts": 8, "num_experts_per_tok": 3, "rotary_dim": 12}, None),
}
NEW_PARTS = ["qwen3_5_moe", "nemotron_h latent", "gemma4", "qwen4_exp"]  # between them, they have every kind of part
RECURRENT = ["qwen3_5_moe", "qwen3_next", "qwen4_exp", "qwen4_moe", "nemotron_h", "nemotron_h latent"]


def write_hybrid(folder, name, published=True, tower=None, **changes):
    torch.manual_seed(0)
    model_type = name.split()[0]
    if model_type == "qwen4_moe" and model_type not in CONFIG_MAPPING:  # transformers 5.17 has only the other name
        model_type = "qwen4_exp"
    text, usual_tower = CONFIGS[name]
    tower = usual_tower and usual_tower | (tower or {})
    text = json.loads(json.dumps(text | changes))
    config = AutoConfig.for_model(model_type, **{"text_config": text, "vision_config": tower} if tower else text)
    model = randomize(model_class(config).from_config(config))
    model.save_pretrained(folder, save_original_format=published)
    if published:
        _publish(folder, model_type, text)
    return write_tokenizer(folder, byte_level())


def _publish(folder, model_type, text):
    """The makers' own spellings and layouts, where transformers saves others, and the layers that predict further."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    saved = json.loads((folder / "config.json").read_text())
    if model_type == "qwen3_vl_moe":
        inner = text["moe_intermediate_size"]
        stacks = [name for name in tensors if ".experts." in name and tensors[name].shape[1] in (2 * inner, 96)]
        is_as_published = all(tensors[name].shape[1:] in ((96, 2 * inner), (inner, 96)) for name in stacks)
        tensors |= {} if is_as_published else {name: tensors[name].mT.contiguous() for name in stacks}
    elif model_type == "gemma4":
        own = {key: text[key] for key in _GEMMA_HEADS}
        kept = {key: value for key, value in saved["text_config"].items() if key != "per_layer_config"}
        edit_json(folder / "config.json", text_config=kept | own)
    elif model_type == "minimax_m2":
        edit_json(folder / "config.json", rope_parameters=None, rope_theta=700, rotary_dim=text["rotary_dim"])
    else:
        tensors["mtp.layers.0.norm.weight"] = torch.full((96,), torch.nan)
    if model_type == "nemotron_h":
        kept = {key: value for key, value in saved.items() if key != "layers_block_type"}
        own = {"hybrid_override_pattern": text["hybrid_override_pattern"], "time_step_limit": [0.0, float("inf")]}
        (folder / "config.json").write_text(json.dumps(kept | own))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
