"""Notes to print at the start when a checkpoint is served differently from what its user may expect."""

from collections.abc import Iterable

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.protos.contracts.settings import ELEMENT_BYTES, AttentionSettings, WorkerSettings
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.read_bytes import buffer_bytes, read_extents
from moesaic.workers.models.layers.cache_spec import OWN_STATE_SLOTS, CacheLayout, CacheLimits
from moesaic.workers.models.model import Model

_ROWS_AT_ONCE = 512


def notes_on(model: Model, dtype: str) -> list[str]:
    """`dtype` is the value of the config's key, which may be "auto"."""
    notes = []
    if model.weights.embedding.dtype == "F16" and dtype == "auto":
        notes.append(
            "the checkpoint is float16, which runs as float32 unless all workers have GPUs: that is exact, but slower"
            " and takes twice the memory. Set dtype=bfloat16 to round it instead"
        )
    if model.spec.tied_embeddings and _has_another_head(model):
        notes.append(
            "config.json ties the head to the embeddings (tie_word_embeddings), but the checkpoint stores a head of"
            " its own, lm_head.weight, which is used"
        )
    return notes


def notes_on_workers(workers: Iterable[WorkerSettings]) -> list[str]:
    for worker in workers:
        if worker.device == "cpu" and (worker.dtype == "float16" or worker.activations == "fp8"):
            asked = "dtype=float16" if worker.dtype == "float16" else "activations=fp8"
            return [f"{asked} has no fast kernels on a CPU, so CPU workers use the reference ones, which are slow"]
    return []


def notes_on_cache(layout: CacheLayout, dtype: str, settings: AttentionSettings, size_bytes: int) -> list[str]:
    """Where a KV cache of this size allows less than the settings do. A kernel set's padding may lower it further."""
    limits = CacheLimits(settings.max_running, settings.max_model_len, settings.max_batch_tokens)
    blocks = layout.divide(size_bytes, layout.block_bytes(ELEMENT_BYTES[dtype]), limits)
    if not blocks:
        return []
    shortfalls = []
    if (tokens := layout.capacity(blocks) * BLOCK_TOKENS) < settings.max_model_len:
        shortfalls.append(f"a context of about {tokens:,} tokens")
    if layout.has_states and (sequences := blocks[-1] // OWN_STATE_SLOTS) < settings.max_running:
        shortfalls.append(f"the recurrent states of about {sequences:,} sequences at once")
    if not shortfalls:
        return []
    return [f"the KV cache has room only for {' and for '.join(shortfalls)}: raise attention.kv_cache for more"]


def _has_another_head(model: Model) -> bool:
    """Whether the checkpoint stores an output head that is known to differ from its embeddings."""
    embedding = model.weights.embedding
    head = model.weights.head
    if head == embedding:
        return False
    if not isinstance(head, Extent) or head.dtype != embedding.dtype:
        return True
    if not all(table.shard and table.shard.stamp for table in (head, embedding)):  # they were not downloaded
        return False
    spans = [(start, min(start + _ROWS_AT_ONCE, head.shape[0])) for start in range(0, head.shape[0], _ROWS_AT_ONCE)]
    return any(_read(head.rows(*span)) != _read(embedding.rows(*span)) for span in spans)


def _read(extent: Extent) -> bytearray:
    buffer = bytearray(buffer_bytes([extent]))
    [start] = read_extents([extent], memoryview(buffer), direct=False)
    return buffer[start : start + extent.nbytes]
