"""UltraMem V1 and V2: OLMo's dense blocks with memory layers beside them. docs/ultramem.md describes the format."""

import math
import re
from itertools import pairwise

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.stored_formats import pick
from moesaic.workers.models.checkpoint.weight_map import ExpertWeights
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.layers.dense_mlp import DenseMlp, DenseWeights
from moesaic.workers.models.layers.layer import LayerSpec
from moesaic.workers.models.layers.memories.ultramem import HEADS_SHARING_QUERY, Search, UltraMem
from moesaic.workers.models.layers.mixers.grouped_attention import GroupedAttention, GroupedWeights
from moesaic.workers.models.layers.model_spec import ModelSpec, TensorNames
from moesaic.workers.models.layers.norm import Norm
from moesaic.workers.models.layers.residuals.pre_norm import PreNorm
from moesaic.workers.models.layers.rope import Rope
from moesaic.workers.models.services.tables_interface import TableSpec

FORMAT_VERSION = 1
_NAMES = TensorNames("transformer.", "wte", "transformer.ff_out", "blocks")
_MOST_LINES = math.isqrt(2**31 - 1)  # a cell's address is an int32
_MOST_KEPT = 1024
_MOST_RANK = 8
_MOST_SLICES = 256
_MOST_BLOCKS = 1024
_ONLY_VALUES = {
    "block_type": "sequential",
    "activation_type": "swiglu",
    "layer_norm_type": "rms",
    "layer_norm_with_affine": True,
    "attention_layer_norm_with_affine": True,
    "include_bias": False,
    "bias_for_layer_norm": False,
    "rope": True,
    "alibi": False,
    "norm_after": False,
    "embedding_layer_norm": False,
    "multi_query_attention": False,
    "block_group_size": 1,
}


class _FusedAttention(GroupedAttention):
    """Attention whose queries, keys and values come from one stored matrix."""

    def locate(self, tensors: LayerTensors) -> GroupedWeights:
        outputs = (self.query_heads + 2 * self.kv_heads) * self.head_dim
        normed = "qk" if self.norms == "head" else ""
        return GroupedWeights(
            spec=self,
            qkv=tensors.projection({"att_proj": outputs}, tensors.width),
            gates=None,
            output=tensors.projection({"attn_out": tensors.width}, tensors.width),
            norms=tuple(Norm(tensors.tensor(f"{part}_norm.weight", self.head_dim)) for part in normed),
            sinks=None,
        )


class _GateLastMlp(DenseMlp):
    """An MLP whose first stored matrix has the rows of up, and then those of the gate."""

    def locate(self, tensors: LayerTensors) -> DenseWeights:
        both = tensors.matrix("ff_proj", 2 * self.inner, tensors.width)
        up, gate = pick(both, range(self.inner)), pick(both, range(self.inner, 2 * self.inner))
        return DenseWeights(ExpertWeights(gate, up, tensors.matrix("ff_out", tensors.width, self.inner)), None)


def describe(config: ModelConfig) -> ModelSpec:
    if config.count("format_version") != FORMAT_VERSION:
        expected = f"{FORMAT_VERSION}, the only version of the ultramem format that this release reads"
        raise config.wrong("format_version", config.values["format_version"], expected)
    for key, value in _ONLY_VALUES.items():
        config.require(key, value)
    width, depth = config.count("d_model"), config.count("n_layers", most=_MOST_BLOCKS)
    residual = PreNorm(config.number("layer_norm_eps", 1e-5), modules=("attn_norm", "ff_norm"), final_module="ln_f")
    mlp = _GateLastMlp(_multiple(config, "mlp_hidden_size", 2, "even", config.count("mlp_ratio", 4) * width) // 2)
    is_v1 = config.require("mem_type", "ultramem_v1", "ultramem_v2") == "ultramem_v1"
    tokens = config.count("vocab_size")
    if (embedding_rows := config.count("embedding_size", tokens)) < tokens:
        raise config.wrong("embedding_size", embedding_rows, "at least vocab_size")
    return ModelSpec(
        vocab_size=embedding_rows,
        max_positions=config.count("max_sequence_length"),
        width=width,
        tied_embeddings=config.flag("weight_tying", True),
        layers=(LayerSpec(_attention(config, residual.eps), mlp, residual),) * depth,
        logit_divisor=math.sqrt(width) if config.flag("scale_logits", False) else 1.0,
        names=(_NAMES,),
        memories=(_memories_v1 if is_v1 else _memories_v2)(config, _spans(config, depth), residual.eps),
    )


def _attention(config: ModelConfig, eps: float) -> GroupedAttention:
    heads = config.count("n_heads")
    dim = _multiple(config, "d_model", heads, "a multiple of n_heads") // heads
    has_norms = config.flag("attention_layer_norm", False)
    if has_norms and "clip_qkv" in config.values:  # OLMo clips before those norms, and the kernels clip after them
        raise config.wrong("clip_qkv", config.values["clip_qkv"], "null if attention_layer_norm is set")
    return _FusedAttention(
        query_heads=heads,
        kv_heads=config.count("n_kv_heads", heads),
        head_dim=dim,
        scale=dim**-0.5,
        rope=Rope(dim, config.number("rope_theta", 10_000)),
        norms="head" if has_norms else "none",
        norm_eps=eps,
        clip=config.number("clip_qkv", 0) if "clip_qkv" in config.values else 0.0,
    )


def _spans(config: ModelConfig, depth: int) -> list[tuple[int, int]]:
    """Each memory layer's first and last block. Of two that overlap, the authors' code would drop one."""
    way = config.values.get("mem_insert_way")
    if way == "full":
        return [(block, block) for block in range(depth)]
    if isinstance(way, str) and re.fullmatch(r"\d{1,9}:\d{1,9}(/\d{1,9}:\d{1,9})*", way):
        spans = [(int(first), int(last)) for first, last in re.findall(r"(\d+):(\d+)", way)]
        are_apart = all(earlier[1] < later[0] for earlier, later in pairwise(spans))
        if are_apart and all(first <= last < depth for first, last in spans):
            return spans
    expected = (
        f"'full', or spans of blocks in the form 'FIRST:LAST/FIRST:LAST', which are in order, apart and below {depth}"
    )
    raise config.wrong("mem_insert_way", way, expected)


def _memories_v1(config: ModelConfig, spans: list[tuple[int, int]], eps: float) -> tuple[UltraMem, ...]:
    """Each layer has a table of its own."""
    side, groups = config.count("mem_knum"), config.count("mem_value_expand_time", 4)
    if math.isqrt(groups) ** 2 != groups:
        raise config.wrong("mem_value_expand_time", groups, "a square number")
    search = _search(config, side * math.isqrt(groups), eps)
    modules = [f"mem_blocks.{index}" for index in range(len(spans))]
    return tuple(
        UltraMem(module, *span, search, _values(config, module, side**2, search), side**2, groups=groups)
        for module, span in zip(modules, spans, strict=True)
    )


def _memories_v2(config: ModelConfig, spans: list[tuple[int, int]], eps: float) -> tuple[UltraMem, ...]:
    """Each layer has a window on the shared tables."""
    step_rows = config.count("mem_knum", most=_MOST_LINES) ** 2
    rows = len(spans) * step_rows
    if (share := config.number("mem_share_ratio", 1)) > 1:
        raise config.wrong("mem_share_ratio", share, "at most 1")
    side, expansion = int((rows * share) ** 0.5), config.count("mem_key_expand_time", 1)
    if (groups := config.count("mem_value_expand_time", 1)) not in (1, expansion**2):
        raise config.wrong("mem_value_expand_time", groups, "1, or the square of mem_key_expand_time")
    search = _search(config, side * expansion, eps, config.flag("mem_q_for_each_tucker_rank", False))
    values = _values(config, "full_memory_layer", rows, search)
    pre_values = None
    if pre_width := config.count("mem_pre_vdim", 0, least=0):
        pre_values = TableSpec("full_memory_layer.pre_values_for_look_up", rows, pre_width, values.rows_per_token)
    gelu = config.flag("mem_use_glu_act", False)
    return tuple(
        UltraMem(f"mem_blocks.{index}", *span, search, values, side**2, index * step_rows, groups, pre_values, gelu)
        for index, span in enumerate(spans)
    )


def _search(config: ModelConfig, lines: int, eps: float, has_two_queries: bool = False) -> Search:
    if not 0 < lines <= _MOST_LINES:
        raise CheckpointError(
            f"{config.path} describes a grid with {lines:,} keys on each side; supported: 1 to {_MOST_LINES:,}"
        )
    heads = config.count("mem_head")
    rank = config.count("mem_tucker_rank", 2, most=_MOST_RANK)
    if has_two_queries and rank != 2:
        raise config.wrong("mem_tucker_rank", rank, "2 if mem_q_for_each_tucker_rank is set")
    queries = 2 if has_two_queries else 1
    config.require("mem_head", 1, *(HEADS_SHARING_QUERY * (used + 1) for used in range(queries)))
    return Search(
        heads=heads,
        lines=lines,
        kept=config.count("mem_knn", most=min(lines, _MOST_KEPT)),
        key_dim=config.count("mem_kdim"),
        rank=rank,
        slices=config.count("mem_tucker_multihead", 2, most=_MOST_SLICES),
        stored_queries=queries,
        eps=eps,
    )


def _values(config: ModelConfig, module: str, rows: int, search: Search) -> TableSpec:
    width = _multiple(config, "mem_vdim", search.slices, "a multiple of mem_tucker_multihead")
    return TableSpec(f"{module}.values_for_look_up", rows, width, search.heads * search.kept)


def _multiple(config: ModelConfig, key: str, factor: int, expected: str, default: int | None = None) -> int:
    if (value := config.count(key, default)) % factor:
        raise config.wrong(key, value, expected)
    return value
