"""Qwen2-MoE, which has biases and a gated shared expert, and Qwen3-MoE, which has a norm on each head."""

from dataclasses import replace

from moesaic.workers.kernels.formats import Routing
from moesaic.workers.models.checkpoint.expert_storage import PlainExperts
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.config.values import Values
from moesaic.workers.models.layers.dense_mlp import DenseMlp, mlp_modules
from moesaic.workers.models.layers.layer import FeedForwardSpec, LayerSpec
from moesaic.workers.models.layers.mixers.grouped_attention import GroupedAttention
from moesaic.workers.models.layers.model_spec import ModelSpec, TensorNames, Vision
from moesaic.workers.models.layers.moe import Moe
from moesaic.workers.models.layers.residuals.pre_norm import PreNorm

_UNUSED = (r".*\.shared_expert_gate\.weight",)  # transformers saves it even if the shared expert has no width
VISION_TENSORS = r"(?:model\.)?(visual\..*)"
NAMES_BESIDE_VISION = TensorNames("model.language_model."), TensorNames()


def describe_v2(config: ModelConfig) -> ModelSpec:
    attention = replace(config.grouped_attention(theta=10_000), qkv_bias=config.flag("qkv_bias", True))
    every_other = range(0, config.count("max_window_layers", 28, least=0), 2)
    window = config.optional_window()
    windows = config.windows(window, every_other) if window else [0] * config.depth
    parts = feed_forward_parts(config, gated_shared(config), config.flag("norm_topk_prob", False))
    return config.model(_layers(config, attention, windows, parts), positions=32_768, unused_tensors=_UNUSED)


def describe_v3(config: ModelConfig) -> ModelSpec:
    parts = feed_forward_parts(config, None, config.flag("norm_topk_prob", False))
    layers = _layers(config, _attention_v3(config, theta=10_000), [config.optional_window()] * config.depth, parts)
    return config.model(layers, positions=32_768)


def describe_v3_vision(config: ModelConfig) -> ModelSpec:
    """Qwen3-VL, whose tower also gives rows to add after the first layers ("deepstack")."""
    parts = feed_forward_parts(config, None, normalizes=True, transposed=True)
    layers = _layers(config, _attention_v3(config, theta=500_000), [0] * config.depth, parts)
    tower = Values(config.path, {"deepstack_visual_indexes": [8, 16, 24], **config.section("vision_config")})
    deep_layers = len(tower.items("deepstack_visual_indexes"))
    vision = grid_vision(config, layers, token_id=151_655, sections=[24, 20, 20])._replace(deep_layers=deep_layers)
    return config.model(
        layers, positions=128_000, unused_tensors=(VISION_TENSORS,), names=NAMES_BESIDE_VISION, vision=vision
    )


def grid_vision(config: ModelConfig, layers: list[LayerSpec], token_id: int, sections: list[int]) -> Vision:
    """RoPE's pairs take the three axes in turn, until the sections of rows and of columns are used up.

    `token_id` and `sections` are the family's defaults.
    """
    rope = Values(config.path, config.section("rope_scaling") or config.section("rope_parameters"))
    sections = rope.items("mrope_section") or sections
    if len(sections) < 3 or not all(type(own) is int for own in sections):
        raise rope.wrong("mrope_section", sections, "three whole numbers")
    pairs = max((own.dim // 2 for layer in layers if layer.mixer for own in layer.mixer.ropes), default=0)
    axes = tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))
    return Vision(VISION_TENSORS, config.count("image_token_id", token_id, least=0), axes=axes)


def gated_shared(config: ModelConfig) -> DenseMlp | None:
    width = config.count("shared_expert_intermediate_size", least=0)
    return DenseMlp(width, mlp_modules("mlp.shared_expert"), "mlp.shared_expert_gate") if width else None


def feed_forward_parts(
    config: ModelConfig, shared: DenseMlp | None, normalizes: bool, transposed: bool = False
) -> list[FeedForwardSpec]:
    routing = Routing(config.count("num_experts_per_tok"), normalizes=normalizes)
    moe = Moe(
        config.experts(),
        config.count("moe_intermediate_size"),
        routing,
        shared,
        storage=PlainExperts(transposed=transposed),
    )
    moe_every = config.count("decoder_sparse_step", 1)
    listed_as_dense = config.items("mlp_only_layers")
    return [
        DenseMlp(config.count("intermediate_size")) if index in listed_as_dense or (index + 1) % moe_every else moe
        for index in range(config.depth)
    ]


def _attention_v3(config: ModelConfig, theta: float) -> GroupedAttention:
    biased = config.flag("attention_bias", False)
    return replace(config.grouped_attention(theta), qkv_bias=biased, output_bias=biased, norms="head")


def _layers(
    config: ModelConfig, attention: GroupedAttention, windows: list[int], parts: list[FeedForwardSpec]
) -> list[LayerSpec]:
    residual = PreNorm(config.number("rms_norm_eps", 1e-6))
    return [
        LayerSpec(replace(attention, window=window, norm_eps=residual.eps), part, residual)
        for window, part in zip(windows, parts, strict=True)
    ]
