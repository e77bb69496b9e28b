"""The unit of the KV cache, and the names by which workers and routers recognise a shared prefix."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

from moesaic.protos.worker_pb2 import Load

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    """The number of blocks that hold this many tokens."""
    return -(-tokens // BLOCK_TOKENS)


def window_reserve(window: int) -> int:
    """The most blocks that a sequence needs for its layers with a window, to advance by one token."""
    return blocks_for(window) + 1 if window else 0


def extend_block_keys(keys: list[bytes], tokens: Sequence[int], tenant: str) -> list[bytes]:
    """Add a key to `keys` for each full block of `tokens` that has none yet, and return `keys`.

    A key covers its block and everything before it, so equal keys mean equal KV contents. It covers the tenant too,
    or a quick answer would tell one tenant what another has asked.
    """
    for start in range(len(keys) * BLOCK_TOKENS, len(tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        block = array("i", tokens[start : start + BLOCK_TOKENS]).tobytes()
        keys.append(blake2b((keys[-1] if keys else blake2b(tenant.encode()).digest()) + block, digest_size=16).digest())
    return keys


def kv_usage(load: Load) -> float:
    return load.used_blocks / max(load.total_blocks, 1)
