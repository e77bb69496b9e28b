"""The rate at which a disk serves direct reads of an expert's size."""

import mmap
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def read_bytes_per_s(path: Path, read_bytes: int = 2 << 20, reads: int = 600) -> float:
    """At random places in the file, with the better of 4 and 8 reads in flight."""
    descriptor, places = os.open(path, os.O_RDONLY | os.O_DIRECT), path.stat().st_size // read_bytes

    def read(count: int) -> None:
        buffer = mmap.mmap(-1, read_bytes)
        for _ in range(count):
            os.preadv(descriptor, [buffer], random.randrange(places) * read_bytes)

    def rate(depth: int) -> float:
        started_s = time.perf_counter()
        with ThreadPoolExecutor(depth) as threads:
            list(threads.map(read, [reads // depth] * depth))
        return reads * read_bytes / (time.perf_counter() - started_s)

    try:
        return max(rate(4), rate(8))
    finally:
        os.close(descriptor)
