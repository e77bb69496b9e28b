"""DeepSeek-V4: compressed attention, four residual streams, clamped experts, and some routing by token id."""

from dataclasses import replace

from moesaic.workers.kernels.formats import Activation, Routing
from moesaic.workers.models.checkpoint.expert_storage import PlainExperts
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.config.values import Values
from moesaic.workers.models.families.deepseek.v32 import indexer
from moesaic.workers.models.layers.dense_mlp import DenseMlp, DenseWeights, mlp_modules
from moesaic.workers.models.layers.layer import LayerSpec
from moesaic.workers.models.layers.mixers.compressed_attention import CompressedAttention
from moesaic.workers.models.layers.mixers.compressor import Compressor
from moesaic.workers.models.layers.model_spec import ModelSpec, TensorNames
from moesaic.workers.models.layers.moe import Moe
from moesaic.workers.models.layers.residuals.hyper_connections import STREAMS, HyperConnections
from moesaic.workers.models.layers.rope import Rope
from moesaic.workers.models.layers.softplus_gate import SoftplusGate

# As published, as transformers saves them when it is asked for those, and as it has them itself.
_NAMES = TensorNames("", "embed", "head"), TensorNames(head="head", marker="head.weight"), TensorNames()
_MATRICES = "w1", "w3", "w2"
_WINDOW, _SPARSE, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_KINDS = {0: _WINDOW, 4: _SPARSE, 128: _HEAVY}  # by the ratio of their compression


class _SharedExpert(DenseMlp):
    """Under its published names, or else under those of transformers."""

    def locate(self, tensors: LayerTensors) -> DenseWeights:
        converted = mlp_modules("mlp.shared_experts")
        is_converted = tensors.has_matrix(converted[0]) and not tensors.has_matrix(self.modules[0])
        return DenseMlp.locate(replace(self, modules=converted) if is_converted else self, tensors)


def describe(config: ModelConfig) -> ModelSpec:
    for key, value in {"hc_mult": STREAMS, "num_key_value_heads": 1, "attention_bias": False}.items():
        config.require(key, value)
    if config.count("hidden_size") % 16:
        raise config.wrong("hidden_size", config.count("hidden_size"), "a multiple of 16")
    eps = config.number("rms_norm_eps", 1e-6)
    residual = HyperConnections(eps, config.number("hc_eps", 1e-6), config.count("hc_sinkhorn_iters", 20))
    parts = zip(_attention_kinds(config), _moes(config), strict=True)
    layers = [LayerSpec(_attention(config, kind, eps), moe, residual) for kind, moe in parts]
    return config.model(layers, positions=1 << 20, names=_NAMES, unused_tensors=(r"(model\.)?mtp\..*",))


def _attention_kinds(config: ModelConfig) -> list[str]:
    if kinds := config.layer_kinds("layer_types", tuple(_KINDS.values())):
        return kinds
    ratios = config.items("compress_ratios")[: config.depth]  # the prediction layers' follow
    if len(ratios) < config.depth or not all(ratio in tuple(_KINDS) for ratio in ratios):
        raise config.wrong("compress_ratios", config.values.get("compress_ratios"), "0, 4 or 128 for each layer")
    return [_KINDS[ratio] for ratio in ratios]


def _attention(config: ModelConfig, kind: str, eps: float) -> CompressedAttention:
    dim = config.count("head_dim")
    rates = Values(config.path, {own: ratio for ratio, own in _KINDS.items()} | dict(config.section("compress_rates")))
    return CompressedAttention(
        query_heads=config.count("num_attention_heads"),
        head_dim=dim,
        query_rank=config.count("q_lora_rank"),
        window=config.count("sliding_window"),
        output_groups=config.count("o_groups"),
        output_rank=config.count("o_lora_rank"),
        rope=_rope(config, dim, is_compressed=kind != _WINDOW),
        eps=eps,
        compressor=None if kind == _WINDOW else Compressor(dim, rates.count(kind), 2 if kind == _SPARSE else 1),
        indexer=indexer(config) if kind == _SPARSE else None,
    )


def _rope(config: ModelConfig, head_dim: int, is_compressed: bool) -> Rope:
    """Only layers with a compressor are stretched. They have a base of their own, and YaRN does not amplify them."""
    settings = config.section("rope_scaling") or config.section("rope_parameters")
    if "main" in settings:  # as transformers saves them
        own = dict(Values(config.path, settings).section("compress" if is_compressed else "main"))
    else:
        theta = config.number("compress_rope_theta", 160_000)
        own = {"attention_factor": 1, **settings, "rope_theta": theta} if is_compressed else {}
    share = config.number("partial_rotary_factor", config.count("qk_rope_head_dim", head_dim // 8) / head_dim)
    return config.rope_from(own, head_dim, 10_000, share)


def _moes(config: ModelConfig) -> list[Moe]:
    required = {"scoring_func": "sqrtsoftplus", "norm_topk_prob": True, "n_shared_experts": 1, "mlp_bias": False}
    for key, value in required.items():
        config.require(key, value)
    inner, activation = config.count("moe_intermediate_size"), Activation(limit=config.number("swiglu_limit", 10))
    routing = Routing(config.count("num_experts_per_tok"), scale=config.number("routed_scaling_factor", 1.5))
    shared = _SharedExpert(inner, tuple(f"ffn.shared_experts.{name}" for name in _MATRICES), activation=activation)
    moe = Moe(config.experts(), inner, routing, shared, SoftplusGate(), activation, ("ffn", "mlp"))
    moe = replace(moe, storage=PlainExperts(_MATRICES))
    by_id = replace(moe, gate=SoftplusGate(listed_tokens=config.count("vocab_size")))
    if kinds := config.layer_kinds("mlp_layer_types", ("hash_moe", "moe")):
        return [by_id if kind == "hash_moe" else moe for kind in kinds]
    return [by_id if layer < config.count("num_hash_layers", 3, least=0) else moe for layer in range(config.depth)]
