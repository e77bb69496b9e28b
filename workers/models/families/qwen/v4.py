"""Qwen4: the delta rule and sparse attention on gated residual streams, with tables of n-grams before some layers."""

from dataclasses import replace

from moesaic.workers.kernels.recurrent.shapes import Gating
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.families.qwen.next import (
    UNUSED_TENSORS,
    attending_layers,
    delta_rule,
    gated_attention,
    separate_inputs,
)
from moesaic.workers.models.families.qwen.v3 import NAMES_BESIDE_VISION, feed_forward_parts, gated_shared
from moesaic.workers.models.layers.layer import LayerSpec
from moesaic.workers.models.layers.memories.ngram_hash import NgramHash
from moesaic.workers.models.layers.memories.ngram_memory import NgramMemory
from moesaic.workers.models.layers.mixers.indexed_attention import IndexedAttention
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.layers.residuals.gated_streams import GatedStreams

_INDEXER = {"indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_compress_ratio": 4, "indexer_budget": 2048}
_LONGEST_NGRAM = 16
_MOST_PARTS = 1 << 16
_MOST_ROWS = 2**31  # which also bounds the search for primes


def describe_moe(config: ModelConfig) -> ModelSpec:
    """It differs from `qwen4_exp` only in having defaults for the indexer."""
    return describe_exp(config.with_defaults(**_INDEXER))


def describe_exp(config: ModelConfig) -> ModelSpec:
    if (width := config.count("hidden_size")) % 16:
        raise config.wrong("hidden_size", width, "a multiple of 16, since no other is supported")
    config.require("indexer_kv_heads", 1)
    eps = config.number("rms_norm_eps", 1e-6)
    streams = GatedStreams(config.count("hc_count", 4), config.count("hc_lowrank", 320), eps)
    attention = IndexedAttention(gated_attention(config, eps, rotary_share=1.0), *map(config.count, _INDEXER))
    is_sigmoid = config.require("output_gate_type", "silu", "sigmoid") == "sigmoid"
    gating = Gating.SIGMOID_AFTER_NORM if is_sigmoid else Gating.SILU_AFTER_NORM
    recurrent = replace(delta_rule(config, eps, separate_inputs), gating=gating)
    attends = attending_layers(config, ("full_attention", "indexed_attention", "qwen_sparse_attention"))
    parts = feed_forward_parts(config, gated_shared(config), config.flag("norm_topk_prob", True))
    layers = [
        LayerSpec(attention if own else recurrent, part, streams) for own, part in zip(attends, parts, strict=True)
    ]
    return config.model(
        layers,
        positions=32_768,
        unused_tensors=UNUSED_TENSORS,
        names=NAMES_BESIDE_VISION,
        memories=_memories(config, streams),
    )


def _memories(config: ModelConfig, streams: GatedStreams) -> tuple[NgramMemory, ...]:
    numbers = config.items("ple_layer_ids")
    if not all(type(own) is int and 1 <= own <= config.depth for own in numbers):
        raise config.wrong("ple_layer_ids", numbers, f"layers, counted from 1 to {config.depth}")
    return tuple(_memory(config, streams, table, number - 1) for table, number in enumerate(sorted(set(numbers))))


def _memory(config: ModelConfig, streams: GatedStreams, table_number: int, layer: int) -> NgramMemory:
    hashing = NgramHash(
        table_number,
        longest=config.count("ngram_size", 3, most=_LONGEST_NGRAM),
        heads_per_length=config.count("heads_per_ngram", 8),
        least_head_rows=config.count("ngram_vocab_size_base", 20_000_000),
        seed=config.count("seed", 1234, least=0),
        vocab_size=config.count("vocab_size"),
        boundary=_boundary(config),
    )
    if not hashing.heads:
        raise config.wrong("ngram_size", hashing.longest, "at least 2")
    if hashing.least_head_rows * hashing.heads >= _MOST_ROWS:
        raise config.wrong("ngram_vocab_size_base", hashing.least_head_rows, "small enough for a table of 2^31 rows")
    embedding_width = config.count("ple_embed_dim", config.count("hidden_size"))
    if embedding_width % hashing.heads:
        raise config.wrong("ple_embed_dim", embedding_width, f"a multiple of the {hashing.heads} n-gram heads")
    return NgramMemory(
        layer,
        hashing,
        streams,
        width=config.count("hidden_size"),
        embedding_width=embedding_width,
        row_multiple=config.count("make_ngram_vocab_size_divisible_by", 128),
        stored_parts=config.count("split_ngram_parts", 512, most=_MOST_PARTS),
        taps=config.count("ple_conv_kernel_size", 4),
    )


def _boundary(config: ModelConfig) -> int:
    """The first of the text model's end-of-sequence tokens."""
    ends = config.values.get("eos_token_id")
    first = ends[0] if isinstance(ends, list) and ends else ends
    if type(first) is not int or not 0 <= first < config.count("vocab_size"):
        raise config.wrong("eos_token_id", ends, "a token id, or a list of them, at which n-grams end")
    return first
