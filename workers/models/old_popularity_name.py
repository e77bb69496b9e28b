"""The name that release 0.1.0 gave a model's file of hot experts, so that such a file is still found.

That name is a hash of the model's description in that release's own spelling, which is written out here. The text
that it hashes must never change, and later families have no place in it.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.layers.cache_spec import CacheSpec
from moesaic.workers.models.layers.dense_mlp import mlp_modules
from moesaic.workers.models.layers.mixers.latent_attention import LatentAttention
from moesaic.workers.models.layers.model_spec import ModelSpec

_STACKED = ("experts.gate_up_proj", "experts.down_proj")
_USUAL_NAMES = {"moe": ("mlp",), "gate": ("gate",), "expert": ("gate_proj", "up_proj", "down_proj")}
_OTHER_NAMES = {"fused": (_STACKED,), "interleaved": False, "shared": (), "shared_gate": ""}
_DEEPSEEK_NAMES = {"shared": mlp_modules("mlp.shared_experts")}
_GRANITE_NAMES = {
    "moe": ("block_sparse_moe",),
    "gate": ("router.layer", "router"),
    "fused": (("input_linear.weight", "output_linear.weight"), _STACKED),
    "shared": ("shared_mlp.input_linear", "shared_mlp.output_linear"),
}
_NAMES: dict[str, Mapping[str, object]] = {
    "deepseek_v2": _DEEPSEEK_NAMES,
    "deepseek_v3": _DEEPSEEK_NAMES,
    "glm4_moe": _DEEPSEEK_NAMES,
    "gpt_oss": {"gate": ("router",), "interleaved": True},
    "granitemoe": _GRANITE_NAMES,
    "granitemoeshared": _GRANITE_NAMES,
    "mixtral": {"moe": ("block_sparse_moe", "mlp"), "expert": ("w1", "w3", "w2")},
    "olmoe": {},
    "qwen2_moe": {"shared": mlp_modules("mlp.shared_expert"), "shared_gate": "mlp.shared_expert_gate"},
    "qwen3_moe": {},
}
_GROUPED_FIELDS = "query_heads kv_heads head_dim scale qkv_bias output_bias norms clip sinks"
_LATENT_FIELDS = "query_heads query_rank rank plain_dim rotary_dim value_dim scale bias interleaved"


def old_popularity_name(config: ModelConfig, spec: ModelSpec, sampled_digest: str) -> str | None:
    """None for a family that the release did not serve."""
    family = str(config.values.get("model_type"))
    if family not in _NAMES or not spec.routed_layers:
        return None
    first: Any = spec.layers[0]
    windows = [own.window for mixer in spec.mixers for own in mixer.caches if isinstance(own, CacheSpec)]
    moe = spec.moe
    dense_layers = tuple(index for index in range(spec.depth) if index not in spec.routed_layers)
    has_dense_width = dense_layers or _NAMES[family] is _DEEPSEEK_NAMES
    window = max(windows)
    if family == "gpt_oss" or (family == "qwen2_moe" and config.flag("use_sliding_window", False)):
        window = config.count("sliding_window", 128 if family == "gpt_oss" else 0, least=0)
    kind, fields = (
        ("LatentAttention", _LATENT_FIELDS)
        if isinstance(first.mixer, LatentAttention)
        else ("GroupedAttention", _GROUPED_FIELDS)
    )
    values = vars(first.mixer) | {"rotary_dim": first.mixer.rope.dim}
    text = _spelt(
        "ModelSpec",
        vocab_size=spec.vocab_size,
        max_positions=spec.max_positions,
        width=spec.width,
        depth=spec.depth,
        norm_eps=first.residual.eps,
        tied_embeddings=spec.tied_embeddings,
        attention=_spelt(kind, **{name: values[name] for name in fields.split()}),
        rope=first.mixer.rope,
        experts=moe.experts,
        expert_width=moe.expert_width,
        routing=moe.routing,
        names=_spelt("Names", **{**_USUAL_NAMES, **_OTHER_NAMES, **_NAMES[family]}),
        gate_bias=moe.gate.biased,
        clamp=_spelt("Clamp", limit=moe.activation.limit, alpha=moe.activation.alpha) if family == "gpt_oss" else None,
        shared_width=moe.shared.inner if moe.shared else 0,
        dense_layers=dense_layers,
        dense_width=config.count("intermediate_size") if has_dense_width else 0,
        windowed_layers=tuple(index for index, own in enumerate(windows) if own),
        window=window,
        embedding_scale=spec.embedding_scale,
        residual_scale=first.residual.scale,
        logit_divisor=spec.logit_divisor,
    )
    return hashlib.sha256(f"{text}{sampled_digest}".encode()).hexdigest()[:16]


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def _spelt(kind: str, **fields: object) -> str:
    """As a dataclass with these fields prints."""
    return _Verbatim(f"{kind}({', '.join(f'{name}={value!r}' for name, value in fields.items())})")
