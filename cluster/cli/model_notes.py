"""Notes to print at the start when a checkpoint is served differently from what its user may expect."""

from collections.abc import Iterable

from moesaic.protos.contracts.settings import WorkerSettings
from moesaic.workers.models.checkpoint.index import Extent
from moesaic.workers.models.checkpoint.read_bytes import buffer_bytes, read_extents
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
