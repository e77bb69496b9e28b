"""Tiny random checkpoints of every family, in the forms that their makers publish."""

import dataclasses
import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from moesaic.workers.models.checkpoint.index import Extent
from tests.support.checkpoints import edit_json, randomize
from tests.support.tokenizers import BOS, EOS, byte_level, write_tokenizer

_COMMON = {"vocab_size": 271, "hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 6, "rms_norm_eps": 1e-2}
_COMMON |= {"max_position_embeddings": 512, "num_experts_per_tok": 3, "intermediate_size": 64}
_COMMON |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 24}
_YARN = {"rope_type": "yarn", "rope_theta": 700.0, "factor": 16.0, "original_max_position_embeddings": 32}
_SHARING = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2}
_SHARING |= {"moe_intermediate_size": 32, "first_k_dense_replace": 1, "intermediate_size": 160}
_LATENT = {
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
    "num_key_value_heads": 6,
}
_LATENT |= {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}}
_QWEN = _GROUPED | {"num_experts": 8, "moe_intermediate_size": 43}

CONFIGS = {
    "deepseek_v3": _SHARING | _LATENT | {"q_lora_rank": 32},
    "deepseek_v2": _SHARING | _LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "qwen3_moe": _QWEN | {"norm_topk_prob": True, "rope_parameters": _YARN, "mlp_only_layers": [2]},
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 50},
    "mixtral": _GROUPED | {"num_local_experts": 8, "sliding_window": 37},
    "olmoe": {"num_experts": 8, "num_key_value_heads": 3, "clip_qkv": 1.5},
    "glm4_moe": _SHARING | _GROUPED | {"use_qk_norm": True, "attention_bias": True},
    "gpt_oss": _GROUPED
    | {"num_local_experts": 8, "sliding_window": 21, "swiglu_limit": 1.2, "num_hidden_layers": 4}
    | {"rope_parameters": _YARN | {"truncate": False}},
}
FP8_BLOCK = [64, 64]  # so that most matrices end in a short one


def write_family(folder, model_type, dtype=torch.float32, published=True, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(_COMMON | CONFIGS[model_type] | changes)))
    randomize(AutoModelForCausalLM.from_config(config)).to(dtype).save_pretrained(
        folder, save_original_format=published
    )
    if published and model_type == "deepseek_v3":
        _publish_deepseek(folder, config)
    return write_tokenizer(folder, byte_level())


def _publish_deepseek(folder, config):
    """Older spellings, keys that transformers ignores, code that must not run, and the extra prediction layer."""
    rope = dict(config.rope_parameters)
    older = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope | {"type": rope["rope_type"]}}
    del older["rope_scaling"]["rope_type"]
    values = json.loads((folder / "config.json").read_text()) | older
    values |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "num_nextn_predict_layers": 1}
    values["auto_map"] = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    del values["rope_parameters"], values["rope_interleave"]
    (folder / "config.json").write_text(json.dumps(values))
    (folder / "configuration_deepseek.py").write_text("raise SystemExit('remote code has run')")
    tensors = _tensors(folder) | {
        f"model.layers.{config.num_hidden_layers}.eh_proj.weight": torch.full((96, 192), torch.nan)
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def _save_both(plain_folder, folder, plain, stored, **quantization_config):
    save_file(plain, plain_folder / "model.safetensors", {"format": "pt"})
    shutil.copytree(plain_folder, folder)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=quantization_config)
    return folder


def write_fp8(plain_folder, folder, left_alone="layers.1.self_attn.o_proj"):
    """`plain_folder` is left with the values that the new checkpoint stands for."""
    plain, stored = _tensors(plain_folder), {}
    for name, tensor in list(plain.items()):
        if "_proj" not in name or tensor.ndim != 2 or left_alone in name or tensor.isnan().any():
            stored[name] = tensor
            continue
        scales = torch.nn.functional.max_pool2d(tensor.float().abs()[None], FP8_BLOCK, ceil_mode=True)[0] / 448
        scales *= 1 + 3 * torch.rand(scales.shape)
        each = torch.kron(scales, torch.ones(FP8_BLOCK))[: tensor.shape[0], : tensor.shape[1]]
        stored[name], stored[f"{name}_scale_inv"] = (tensor / each).to(torch.float8_e4m3fn), scales
        plain[name] = (stored[name].float() * each).to(tensor.dtype)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": FP8_BLOCK}
    return _save_both(plain_folder, folder, plain, stored, **scheme)


def write_fp8_rows(plain_folder, folder):
    """Likewise, with a scale for each row: GLM's form."""
    plain = _tensors(plain_folder)
    stored = dict(plain)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        scales = stored[f"{name}_scale"] = (plain[name].abs().amax(1, keepdim=True) / 400).bfloat16()
        stored[name] = (plain[name] / scales).to(torch.float8_e4m3fn)
        plain[name] = stored[name].float() * scales
    weights = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True, "dynamic": False}
    rows = weights | {"strategy": "token", "dynamic": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": rows}}
    scheme = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    return _save_both(plain_folder, folder, plain, stored, **scheme)


def write_mxfp4(plain_folder, folder):
    """Likewise, with random codes, whose values transformers gives."""
    plain = _tensors(plain_folder)
    stored = dict(plain)
    for name in [name for name in plain if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=plain[name].dtype)
    return _save_both(plain_folder, folder, plain, stored, quant_method="mxfp4", modules_to_not_convert=["lm_head"])


def extents_in(part):
    """Every stretch of the checkpoint that this part of a model's weights refers to."""
    if isinstance(part, Extent):
        return {part}
    parts = (
        [getattr(part, field.name) for field in dataclasses.fields(part)] if dataclasses.is_dataclass(part) else part
    )
    return set().union(*map(extents_in, parts)) if isinstance(parts, list | tuple) else set()
