"""Who holds which block of the KV cache, and which free blocks still hold a prefix worth finding again."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._free = OrderedDict.fromkeys(range(total))  # the next to be reused comes first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix of `keys`."""
        found = []
        for key in keys:
            if key not in self._block_of:
                break
            found.append(self._block_of[key])
        return found

    def can_allocate(self, count: int, found: Sequence[int] = ()) -> bool:
        return count + sum(block in self._free for block in found) <= self.free

    def allocate(self, count: int, found: Sequence[int] = ()) -> list[int]:
        """Take hold of the blocks in `found`, and of `count` empty ones after them."""
        blocks = list(found)
        for block in found:
            self._free.pop(block, None)
        for _ in range(count):
            block, _ = self._free.popitem(last=False)
            if block in self._key_of:
                del self._block_of[self._key_of.pop(block)]
            blocks.append(block)
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        """Let `find` return a full block. If another block has the same contents, that one stays the known copy."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        # Last first, so that a prefix loses its tail before its head.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._key_of)
