"""The rate at which a disk serves a checkpoint's experts, with nothing else to do."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from moesaic.workers.experts.store.loader import new_read_buffer
from moesaic.workers.models.checkpoint.read_bytes import buffer_bytes, read_extents
from moesaic.workers.models.model import Model


def read_bytes_per_s(model: Model) -> float:
    """Direct reads of every expert in a random order: the best of 4, 8 and again 4 at a time."""
    experts = [expert.extents for layer in model.weights.moe_layers for expert in layer.experts]

    def read(share: list[int]) -> None:
        buffer = new_read_buffer(max(map(buffer_bytes, experts)))
        for index in share:
            read_extents(experts[index], buffer, direct=True)

    def rate(depth: int) -> float:
        order, started_s = random.sample(range(len(experts)), len(experts)), time.perf_counter()
        with ThreadPoolExecutor(depth) as threads:
            list(threads.map(read, [order[start::depth] for start in range(depth)]))
        return sum(extent.nbytes for extents in experts for extent in extents) / (time.perf_counter() - started_s)

    return max(map(rate, (4, 8, 4)))
