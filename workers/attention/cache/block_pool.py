"""Which blocks of the KV cache are in use, and which free blocks still hold a prefix worth finding again."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile


class BlockPool:
    """Counts each block's holders. A free block keeps its contents and its key until it is allocated again."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.uses = [0] * total  # how often each block has been allocated
        self.used_keys: list[bytes] | None = None  # unless None, it collects the keys of released, wanted blocks
        self.notes_published = False  # whether `used_keys` also gets each key as it is published
        self._holders = [0] * total
        self._free = OrderedDict.fromkeys(range(total))  # the next to be reused comes first
        self._expendable: OrderedDict[int, None] = OrderedDict()  # free too, with keys that are unlikely to be sought
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free) + len(self._expendable)

    def find(self, key: bytes) -> int:
        """The block with that key, or -1."""
        return self._block_of.get(key, -1)

    def find_prefix(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix of `keys`."""
        return [self._block_of[key] for key in takewhile(self._block_of.__contains__, keys)]

    def free_after(self, found: Iterable[int]) -> int:
        """How many blocks are still free once the `found` ones are held."""
        return self.free - len([block for block in found if not self._holders[block]])

    def hold(self, found: Iterable[int]) -> None:
        for block in found:
            self._free.pop(block, None)
            self._expendable.pop(block, None)
            self._holders[block] += 1

    def allocate(self, count: int) -> list[int]:
        """Take hold of empty blocks, evicting what they had cached."""
        blocks = [self._take_free() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
            if block in self._key_of:
                del self._block_of[self._key_of.pop(block)]
            self.uses[block] += 1  # last, as `BlockMemory.read` expects
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        """Let a full block be found. If another block has the same contents, that one stays the known copy."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key
            if self.used_keys is not None and self.notes_published:
                self.used_keys.append(key)

    def release(self, blocks: Iterable[int], are_wanted: bool = True) -> None:
        """Drop one hold on each block.

        Free blocks without a key are reused first, then those that are not wanted, then the rest in the order given.
        """
        for block in blocks:
            if self.used_keys is not None and are_wanted and block in self._key_of:
                self.used_keys.append(self._key_of[block])
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._key_of and not are_wanted:
                self._expendable[block] = None
            else:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._key_of)

    def _take_free(self) -> int:
        if self._expendable and (not self._free or next(iter(self._free)) in self._key_of):
            return self._expendable.popitem(last=False)[0]
        return self._free.popitem(last=False)[0]
