"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention. Layers of GLM-5.2 can share a selection."""

from collections.abc import Sequence

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.families.deepseek.v3 import latent_attention, sigmoid_routing, stack
from moesaic.workers.models.layers.mixers.indexer import Indexer
from moesaic.workers.models.layers.mixers.sparse_attention import INDEXER_MODULE, SparseAttention
from moesaic.workers.models.layers.model_spec import ModelSpec

_LETTERS = {"F": "full", "S": "shared"}


def describe(config: ModelConfig) -> ModelSpec:
    return _describe(config.with_defaults(max_position_embeddings=163_840), [True] * config.depth)


def describe_glm(config: ModelConfig) -> ModelSpec:
    defaults = {"rms_norm_eps": 1e-5, "max_position_embeddings": 202_752, "indexer_rope_interleave": True}
    selects = [kind == "full" for kind in _indexer_kinds(config)]
    if not selects[0]:
        raise CheckpointError("config.json has its first layer share a selection, but no layer before it makes one")
    return _describe(config.with_defaults(**defaults), selects)


def indexer(config: ModelConfig) -> Indexer:
    return Indexer(config.count("index_n_heads"), config.count("index_head_dim"), config.count("index_topk"))


def _indexer_kinds(config: ModelConfig) -> list[str]:
    """For each layer, from the first of three spellings that the config has."""
    key = "indexer_types" if "indexer_types" in config.values else "index_topk_pattern"
    if isinstance(pattern := config.values.get(key), str):
        config = ModelConfig(config.path, config.values | {key: [_LETTERS.get(own, own) for own in pattern]})
    if kinds := config.layer_kinds(key, tuple(_LETTERS.values())):
        return kinds
    period = config.count("index_topk_freq", 1, least=0) or 1
    offset = config.count("index_skip_topk_offset", 2, least=0)
    return ["shared" if max(layer - offset + 1, 0) % period else "full" for layer in range(config.depth)]


def _describe(config: ModelConfig, selects: Sequence[bool]) -> ModelSpec:
    config = config.with_defaults(n_shared_experts=1, first_k_dense_replace=3)
    config.require("mlp_bias", False)
    config.layer_kinds("layer_types", ("deepseek_sparse_attention", "indexed_attention"))  # two names for one kind
    config.count("q_lora_rank")  # the indexer's queries come from there
    latent = vars(latent_attention(config))
    interleaved = config.flag("indexer_rope_interleave", False)
    mixers = [
        SparseAttention(**latent, indexer=indexer(config), indexer_interleaved=interleaved, selects=own)
        for own in selects
    ]
    # A config may turn sharing on for a checkpoint that has an indexer in every layer.
    unused = (rf"model\.layers\.{layer}\.{INDEXER_MODULE}\..*" for layer, own in enumerate(selects) if not own)
    return stack(config, mixers, sigmoid_routing(config), unused_tensors=tuple(unused))
