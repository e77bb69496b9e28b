"""The unit of the KV cache, and the keys by which workers and routers recognise a shared prefix."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b

from moesaic.protos.worker_pb2 import Load, PromptImage

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    """The number of blocks that hold this many tokens."""
    return -(-tokens // BLOCK_TOKENS)


def cache_owner(tenant: str, salt: str) -> str:
    """What keys take as their tenant. A salt narrows that to the tenant's requests with the same salt."""
    return f"\0{len(tenant)} {tenant}{salt}" if salt else tenant


def image_roots(images: Iterable[PromptImage]) -> dict[int, bytes]:
    """By a block's place in its prompt: what its key covers of the images that begin in it.

    All images of one size have the same tokens, so the tokens alone would not tell them apart.
    """
    roots: dict[int, bytes] = {}
    for image in images:
        place, offset = divmod(image.run_starts[0], BLOCK_TOKENS)
        roots[place] = roots.get(place, b"") + bytes([offset]) + image.digest
    return roots


def next_block_key(earlier: Sequence[bytes], block: Sequence[int], tenant: str, roots: Mapping[int, bytes]) -> bytes:
    """The key of a full block of tokens, given the keys of the blocks before it, and the prompt's `image_roots`.

    A key covers its block and everything before it, so equal keys mean equal KV contents. It covers the tenant too,
    or a quick answer would tell one tenant what another has asked.
    """
    parent = earlier[-1] if earlier else blake2b(tenant.encode()).digest()
    return blake2b(parent + array("i", block).tobytes() + roots.get(len(earlier), b""), digest_size=16).digest()


def extend_block_keys(
    keys: list[bytes], tokens: Sequence[int], tenant: str, images: Iterable[PromptImage] = ()
) -> list[bytes]:
    """Add a key to `keys` for each full block of `tokens` that has none yet, and return `keys`."""
    roots = image_roots(images)
    for start in range(len(keys) * BLOCK_TOKENS, len(tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        keys.append(next_block_key(keys, tokens[start : start + BLOCK_TOKENS], tenant, roots))
    return keys


def kv_usage(load: Load) -> float:
    return load.used_blocks / max(load.total_blocks, 1)
