"""Choosing an attention worker: by the prefix that it has seen, then by load."""

import bisect
from collections import OrderedDict
from collections.abc import Container, Mapping, Sequence
from itertools import takewhile

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS

# A cached prefix of this length is worth one more request on the worker. So a short system prompt, which all
# requests share, only breaks ties.
_TOKENS_PER_REQUEST = 128
# However long a cached prefix is, its worker gets at most this many more open requests than the others.
_MAX_IMBALANCE = 8


class WorkerChooser:
    """Chooses workers for a prompt. It remembers what it sent where, as an estimate of each worker's prefix cache."""

    def __init__(self) -> None:
        self._seen: dict[str, OrderedDict[bytes, None]] = {}
        self._capacity_blocks: Mapping[str, int] = {}

    def keep_workers(self, cached_blocks: Mapping[str, int]) -> None:
        """Set the size of each worker's prefix cache, which is 0 if it has none. All other workers are forgotten."""
        if cached_blocks != self._capacity_blocks:
            self._seen = {name: self._seen.get(name, OrderedDict()) for name in cached_blocks}
            self._capacity_blocks = cached_blocks

    def best_holders(self, block_keys: Sequence[bytes]) -> list[str]:
        """The workers that have seen the most of a prompt, if that is enough for another to ask them for it."""
        least = _TOKENS_PER_REQUEST // BLOCK_TOKENS
        if len(self._seen) < 2 or len(block_keys) < least:
            return []
        lengths = {
            name: _prefix_length(block_keys, seen) for name, seen in self._seen.items() if block_keys[least - 1] in seen
        }
        longest = max(lengths.values(), default=0)
        return [name for name, length in lengths.items() if length == longest]

    def cached_tokens(self, worker_id: str, block_keys: Sequence[bytes]) -> int:
        return BLOCK_TOKENS * _prefix_length(block_keys, self._seen[worker_id])

    def choose(self, block_keys: Sequence[bytes], loads: Mapping[str, int], answers: int = 1) -> list[str]:
        """Pick a worker for each answer to one prompt, among those in `loads`, which gives each one's open requests."""
        loads = dict(loads)
        shared_blocks = {worker_id: self._shared_blocks(worker_id, block_keys) for worker_id in loads}

        def cost(worker_id: str) -> tuple[float, int]:
            worth = BLOCK_TOKENS * shared_blocks[worker_id] / _TOKENS_PER_REQUEST
            # Among equals the emptier cache wins, so that idle workers' caches fill evenly.
            return loads[worker_id] - worth, len(self._seen[worker_id])

        chosen: list[str] = []
        for _ in range(answers):
            worker_id = min(loads, key=cost)
            if worker_id not in chosen:
                self.remember(worker_id, block_keys)
                shared_blocks[worker_id] = self._shared_blocks(worker_id, block_keys)
            loads[worker_id] += 1
            chosen.append(worker_id)
        return chosen

    def remember(self, worker_id: str, block_keys: Sequence[bytes]) -> None:
        seen = self._seen[worker_id]
        for key in reversed(block_keys):  # as on the worker, a prefix is forgotten from its tail
            seen[key] = None
            seen.move_to_end(key)
        while len(seen) > self._capacity_blocks[worker_id]:
            seen.popitem(last=False)

    def _shared_blocks(self, worker_id: str, block_keys: Sequence[bytes]) -> int:
        """The prompt's leading blocks that the worker has seen, counted only as far as they can change the choice."""
        most = _MAX_IMBALANCE * _TOKENS_PER_REQUEST // BLOCK_TOKENS
        return sum(1 for _ in takewhile(self._seen[worker_id].__contains__, block_keys[:most]))


def _prefix_length(block_keys: Sequence[bytes], seen: Container[bytes]) -> int:
    return bisect.bisect_left(block_keys, True, key=lambda key: key not in seen)
