"""The widths of the models with sparse attention, under the keys of their config.json. The tests use them too."""

from typing import Any

_YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1}
_COMMON = {"moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1, "index_head_dim": 128}
_COMMON |= {"qk_rope_head_dim": 64}
_LATENT = _COMMON | {"kv_lora_rank": 512, "index_topk": 2048, "num_experts_per_tok": 8, "first_k_dense_replace": 0}

# Each has the fewest layers that show each of its kinds of attention, and none of them is dense.
SPARSE_CONFIGS: dict[str, dict[str, Any]] = {
    "DeepSeek-V3.2": _LATENT
    | {"model_type": "deepseek_v32", "num_hidden_layers": 1, "hidden_size": 7168, "intermediate_size": 18432}
    | {"num_attention_heads": 128, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128}
    | {"index_n_heads": 64, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "vocab_size": 129_280}
    | {"rope_scaling": _YARN | {"factor": 40, "original_max_position_embeddings": 4096, "mscale_all_dim": 1.0}}
    | {"max_position_embeddings": 163_840},
    "GLM-5.2": _LATENT
    | {"model_type": "glm_moe_dsa", "num_hidden_layers": 2, "hidden_size": 6144, "intermediate_size": 12288}
    | {"num_attention_heads": 64, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"index_n_heads": 32, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5, "vocab_size": 154_880}
    | {"index_topk_pattern": "FS", "rope_theta": 8_000_000, "max_position_embeddings": 1 << 20},
    "DeepSeek-V4-Flash": _COMMON
    | {"model_type": "deepseek_v4", "num_hidden_layers": 2, "hidden_size": 4096, "compress_ratios": [4, 128]}
    | {"num_attention_heads": 64, "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024}
    | {"index_n_heads": 64, "index_topk": 512, "sliding_window": 128, "num_experts_per_tok": 6, "num_hash_layers": 1}
    | {"rope_scaling": _YARN | {"factor": 16, "original_max_position_embeddings": 65_536}}
    | {"max_position_embeddings": 1 << 20, "vocab_size": 129_280},
}
