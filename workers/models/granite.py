"""IBM's Granite MoE: grouped-query attention, softmax over the top experts, and four scalar multipliers."""

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.compressed import Matrices
from moesaic.workers.models.config import ModelConfig
from moesaic.workers.models.spec import ExpertWeights, LayerWeights, ModelSpec, ModelWeights, Projection, SharedWeights

# As published, and as transformers holds them.
_GATE_NAMES = ("router.layer", "router")
_FUSED_NAMES = (("input_linear.weight", "output_linear.weight"), ("experts.gate_up_proj", "experts.down_proj"))


def describe(config: ModelConfig) -> ModelSpec:
    config.require("hidden_act", "silu")
    width, query_heads = config.count("hidden_size"), config.count("num_attention_heads")
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        max_positions=config.count("max_position_embeddings", 2048),
        width=width,
        layers=config.count("num_hidden_layers"),
        query_heads=query_heads,
        kv_heads=config.count("num_key_value_heads", query_heads),
        head_dim=config.count("head_dim", width // query_heads),
        experts=config.count("num_local_experts", 8),
        top_k=config.count("num_experts_per_tok", 2),
        expert_width=config.count("intermediate_size"),
        shared_width=config.count("shared_intermediate_size") if config.values.get("shared_intermediate_size") else 0,
        rope_theta=config.rope_theta(10_000.0),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        attention_scale=config.number("attention_multiplier", 1.0),
        attention_bias=config.flag("attention_bias", False),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_divisor=config.number("logits_scaling", 1.0),
        tied_embeddings=config.flag("tie_word_embeddings", False),
    )


def expert_modules(layer: int, expert: int) -> tuple[str, ...]:
    prefix = f"model.layers.{layer}.block_sparse_moe.experts.{expert}."
    return prefix + "gate_proj", prefix + "up_proj", prefix + "down_proj"


def locate(spec: ModelSpec, matrices: Matrices) -> ModelWeights:
    checkpoint = matrices.checkpoint
    embedding = checkpoint.tensor("model.embed_tokens.weight", spec.vocab_size, spec.width)
    if "lm_head" in matrices:
        head = matrices.find("lm_head", spec.vocab_size, spec.width)
    elif spec.tied_embeddings:
        head = embedding
    else:
        raise CheckpointError("the checkpoint has no lm_head.weight, and config.json does not tie it to the embeddings")
    layers = tuple(_locate_layer(spec, matrices, layer) for layer in range(spec.layers))
    return ModelWeights(embedding, layers, checkpoint.tensor("model.norm.weight", spec.width), head)


def _locate_layer(spec: ModelSpec, matrices: Matrices, layer: int) -> LayerWeights:
    checkpoint, prefix, width = matrices.checkpoint, f"model.layers.{layer}.", spec.width

    def attention(inputs: int, **outputs: int) -> Projection:
        names = {f"{prefix}self_attn.{name}": count for name, count in outputs.items()}
        weights = tuple(matrices.find(name, count, inputs) for name, count in names.items())
        if not spec.attention_bias:
            return Projection(weights)
        return Projection(weights, tuple(checkpoint.tensor(f"{name}.bias", count) for name, count in names.items()))

    moe = f"{prefix}block_sparse_moe."
    gate_name = _GATE_NAMES[moe + _GATE_NAMES[1] in matrices]
    queries, keys = spec.query_heads * spec.head_dim, spec.kv_heads * spec.head_dim
    return LayerWeights(
        attention_norm=checkpoint.tensor(f"{prefix}input_layernorm.weight", width),
        qkv=attention(width, q_proj=queries, k_proj=keys, v_proj=keys),
        attention_output=attention(queries, o_proj=width),
        expert_norm=checkpoint.tensor(f"{prefix}post_attention_layernorm.weight", width),
        gate=Projection((matrices.find(moe + gate_name, spec.experts, width),)),
        experts=tuple(_locate_experts(spec, matrices, layer, moe)),
        shared=_locate_shared(spec, matrices, f"{prefix}shared_mlp.") if spec.shared_width else None,
    )


def _locate_experts(spec: ModelSpec, matrices: Matrices, layer: int, prefix: str) -> list[ExpertWeights]:
    checkpoint, width, inner, experts = matrices.checkpoint, spec.width, spec.expert_width, range(spec.experts)
    if expert_modules(layer, 0)[0] in matrices:
        outputs, inputs = (inner, inner, width), (width, width, inner)
        return [ExpertWeights(*map(matrices.find, expert_modules(layer, e), outputs, inputs)) for e in experts]
    fused_name, down_name = _FUSED_NAMES[prefix + _FUSED_NAMES[1][0] in checkpoint]
    fused = checkpoint.tensor(prefix + fused_name, spec.experts, 2 * inner, width)
    down = checkpoint.tensor(prefix + down_name, spec.experts, width, inner)
    return [
        ExpertWeights(fused.row(e).rows(0, inner), fused.row(e).rows(inner, 2 * inner), down.row(e)) for e in experts
    ]


def _locate_shared(spec: ModelSpec, matrices: Matrices, prefix: str) -> SharedWeights:
    gated = matrices.find(f"{prefix}input_linear", 2 * spec.shared_width, spec.width)
    return SharedWeights(Projection((gated,)), matrices.find(f"{prefix}output_linear", spec.width, spec.shared_width))
