"""The dense families: Llama, Qwen3, which adds a norm on each head, and Idefics3, which adds a vision tower."""

from dataclasses import replace

from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.config.values import Values
from moesaic.workers.models.layers.dense_mlp import DenseMlp, DenseWeights
from moesaic.workers.models.layers.layer import LayerSpec
from moesaic.workers.models.layers.mixers.grouped_attention import GroupedAttention
from moesaic.workers.models.layers.model_spec import ModelSpec, TensorNames, Vision
from moesaic.workers.models.layers.residuals.pre_norm import PreNorm

_IDEFICS_TOWER = r"model\.((?:vision_model|connector)\..*)"


class _BiasedMlp(DenseMlp):
    """A dense MLP whose three matrices each have a bias."""

    def locate(self, tensors: LayerTensors) -> DenseWeights:
        weights = super().locate(tensors)
        lengths = zip(self.modules, (self.inner, self.inner, tensors.width), strict=True)
        biases = tuple(tensors.tensor(f"{module}.bias", length) for module, length in lengths)
        return replace(weights, matrices=replace(weights.matrices, biases=biases))


def describe(config: ModelConfig) -> ModelSpec:
    mlp = (_BiasedMlp if config.flag("mlp_bias", False) else DenseMlp)(config.count("intermediate_size"))
    layer = LayerSpec(_attention(config), mlp, PreNorm(config.number("rms_norm_eps", 1e-6)))
    return config.model([layer] * config.depth, positions=2048)


def describe_idefics3(config: ModelConfig) -> ModelSpec:
    """SmolVLM is of this family too."""
    Values(config.path, config.section("text_config")).require("model_type", "llama")
    tower = Values(config.path, config.section("vision_config"))
    patches = (tower.count("image_size", 224) // tower.count("patch_size", 32)) ** 2
    tile_tokens = patches // config.count("scale_factor", 2) ** 2
    vision = Vision(_IDEFICS_TOWER, config.count("image_token_id", 128_257, least=0), tile_tokens)
    names = (TensorNames("model.text_model."),)
    return replace(describe(config), unused_tensors=(_IDEFICS_TOWER,), names=names, vision=vision)


def describe_qwen3(config: ModelConfig) -> ModelSpec:
    residual = PreNorm(config.number("rms_norm_eps", 1e-6))
    attention = replace(_attention(config, head_dim=128), norms="head", norm_eps=residual.eps)
    mlp = DenseMlp(config.count("intermediate_size"))
    window = config.optional_window()
    last_layers = range(config.count("max_window_layers", 28, least=0), config.depth)
    layers = [LayerSpec(replace(attention, window=own), mlp, residual) for own in config.windows(window, last_layers)]
    return config.model(layers, positions=32_768)


def _attention(config: ModelConfig, head_dim: int = 0) -> GroupedAttention:
    biased = config.flag("attention_bias", False)
    return replace(config.grouped_attention(theta=10_000, head_dim=head_dim), qkv_bias=biased, output_bias=biased)
