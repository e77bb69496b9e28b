"""Mixtral: softmax over the top experts, and a window on every layer or on none."""

from moesaic.workers.kernels.formats import Routing
from moesaic.workers.models.families.hf_config import ModelConfig
from moesaic.workers.models.spec import ModelSpec, Names


def describe(config: ModelConfig) -> ModelSpec:
    outline, heads = config.outline(positions=131_072, eps=1e-5), config.heads()
    window = config.count("sliding_window", 0, least=0)
    return ModelSpec(
        **outline,
        attention=heads,
        rope=config.rope(heads.head_dim, theta=1_000_000),
        experts=config.experts(),
        expert_width=config.count("intermediate_size"),
        routing=Routing(config.count("num_experts_per_tok", 2)),
        names=Names(moe=("block_sparse_moe", "mlp"), expert=("w1", "w3", "w2")),
        windowed_layers=tuple(range(outline["depth"] if window else 0)),
        window=window,
    )
