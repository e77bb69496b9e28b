"""Applying `attention.kv_dtype` to a model."""

from dataclasses import replace

from moesaic.protos.errors import ConfigError
from moesaic.workers.models.layers.layer import LayerSpec
from moesaic.workers.models.layers.mixers.grouped_attention import GroupedAttention
from moesaic.workers.models.layers.mixers.latent_attention import LatentAttention
from moesaic.workers.models.layers.mixers.recurrent import RecurrentMixer
from moesaic.workers.models.layers.mixers.sparse_attention import SparseAttention
from moesaic.workers.models.layers.model_spec import ModelSpec


def with_kv_dtype(spec: ModelSpec, kv_dtype: str) -> ModelSpec:
    """Recurrent states stay as they are. Raises `ConfigError` for a kind of attention that lacks this dtype."""
    return spec if kv_dtype == "auto" else replace(spec, layers=tuple(map(_with_int8_cache, spec.layers)))


def _with_int8_cache(layer: LayerSpec) -> LayerSpec:
    mixer = layer.mixer
    if mixer is None or isinstance(mixer, RecurrentMixer):
        return layer
    if isinstance(mixer, SparseAttention) or not isinstance(mixer, GroupedAttention | LatentAttention):
        raise ConfigError("attention.kv_dtype is int8, which this model's sparse attention cannot use: set it to auto")
    return replace(layer, mixer=replace(mixer, int8_cache=True))
