"""Reading extents of a checkpoint's files.

Files are never mapped, since a mapped file counts as resident memory, and kills the process if it is cut short.
"""

import errno
import os
from collections.abc import Sequence
from pathlib import Path

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint.digests import Stamp
from moesaic.workers.models.checkpoint.index import Extent

SECTOR_BYTES = 4096  # a direct read's offset, size and address are multiples of it
_ATTEMPTS = 5


def buffer_bytes(extents: Sequence[Extent]) -> int:
    """The buffer that `read_extents` needs. Tensors are not aligned, so it reads the sectors that cover them."""
    return sum(extent.nbytes + 2 * SECTOR_BYTES for extent in extents)


def read_extents(extents: Sequence[Extent], buffer: memoryview, direct: bool) -> list[int]:
    """Read the extents into `buffer`, and return where each one begins there. Neighbours are read together.

    A `direct` read leaves no copy in the page cache, and needs a buffer that starts on a page.
    """
    places: dict[Extent, int] = {}
    left = sorted(extents, key=lambda extent: (extent.path, extent.offset))
    used = 0
    while left:
        first = left[0]
        start = end = first.offset - first.offset % SECTOR_BYTES
        while left and left[0].path == first.path and left[0].offset < end + SECTOR_BYTES:
            extent = left.pop(0)
            places[extent] = used + extent.offset - start
            end = max(end, extent.offset + extent.nbytes)
        size = end - start + -end % SECTOR_BYTES
        _read_unchanged(first, start, buffer[used : used + size], end - start, direct)
        used += size
    return [places[extent] for extent in extents]


def _read_unchanged(extent: Extent, offset: int, buffer: memoryview, least: int, direct: bool) -> None:
    """Read from the extent's shard. If the file was touched but has the same bytes as ever, read again."""
    if not (shard := extent.shard):
        raise CheckpointError(f"{extent.name} is in no shard")
    for _ in range(_ATTEMPTS):
        known = shard.stamp  # before the read, since another thread may move it on
        try:
            count, stamp = _read(shard.path, offset, buffer, least, direct)
        except OSError as error:
            raise CheckpointError(f"cannot read shard {shard.path}: {error.strerror}") from None
        if count >= least and stamp == known:
            return
        shard.confirm()
    raise CheckpointError(f"shard {shard.path} keeps changing while in use")


def _read(path: Path, offset: int, buffer: memoryview, least: int, direct: bool) -> tuple[int, Stamp]:
    """Returns the number of bytes read and the file's stamp, which is taken last so that it shows any write."""

    def attempt(flags: int) -> tuple[int, Stamp]:
        descriptor = os.open(path, os.O_RDONLY | flags)
        count = 0
        try:
            if direct and not flags:  # or pages that were read ahead would stay
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            while count < least and (more := os.preadv(descriptor, [buffer[count:]], offset + count)):
                count += more
            if direct and not flags:
                os.posix_fadvise(descriptor, offset, len(buffer), os.POSIX_FADV_DONTNEED)
            return count, Stamp.of(descriptor)
        finally:
            os.close(descriptor)

    try:
        return attempt(os.O_DIRECT if direct else 0)
    except OSError as error:
        if not direct or error.errno != errno.EINVAL:
            raise
    return attempt(0)  # the file system has no direct reads
