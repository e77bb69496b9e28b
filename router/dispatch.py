"""Choosing an attention worker: by the prefix that it has seen, then by load."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import takewhile

from moesaic.protos.blocks import BLOCK_TOKENS

# A cached prefix of this length is worth one more request on the worker. So a short system prompt, which all
# requests share, only breaks ties.
_TOKENS_PER_REQUEST = 128
# However long a prefix, its worker gets no further than this ahead of the others.
_MAX_IMBALANCE = 8


class Dispatcher:
    """Remembers what it sent where, as an estimate of each worker's prefix cache."""

    def __init__(self) -> None:
        self._seen: dict[str, OrderedDict[bytes, None]] = {}
        self._capacity_blocks: Mapping[str, int] = {}

    def keep_workers(self, cached_blocks: Mapping[str, int]) -> None:
        """Gives the size of each worker's prefix cache, 0 if it has none. All other workers are forgotten."""
        if cached_blocks != self._capacity_blocks:
            self._seen = {name: self._seen.get(name, OrderedDict()) for name in cached_blocks}
            self._capacity_blocks = cached_blocks

    def choose(self, block_keys: Sequence[bytes], loads: Mapping[str, int]) -> str:
        """Pick one of the workers in `loads`, which gives each one's open requests."""

        def cost(worker_id: str) -> tuple[float, int]:
            seen = self._seen[worker_id]
            shared_tokens = BLOCK_TOKENS * sum(1 for _ in takewhile(seen.__contains__, block_keys))
            # Among equals the emptier cache wins, so that idle workers' caches fill evenly.
            return loads[worker_id] - min(shared_tokens / _TOKENS_PER_REQUEST, _MAX_IMBALANCE), len(seen)

        chosen = min(loads, key=cost)
        seen = self._seen[chosen]
        for key in reversed(block_keys):  # as on the worker, a prefix is forgotten from its tail
            seen[key] = None
            seen.move_to_end(key)
        while len(seen) > self._capacity_blocks[chosen]:
            seen.popitem(last=False)
        return chosen
