"""Memory that is kept ready for a context."""

import contextlib
import mmap
from pathlib import Path

import numpy as np
import pytest
import torch

from moesaic.workers.attention.cache.block_pool import BlockPool
from moesaic.workers.attention.kv_tiers import headroom
from tests.support.clusters import local_layout, wait_for


def blocks_with_pages(row):
    """Each block is one page."""
    with Path("/proc/self/pagemap").open("rb") as pages:
        pages.seek(row.data_ptr() // mmap.PAGESIZE * 8)
        return int((np.frombuffer(pages.read(8 * len(row)), np.uint64) >> np.uint64(63)).sum())


def test_an_idle_worker_gets_the_pages_of_the_next_blocks_and_changes_none(monkeypatch):
    monkeypatch.setattr(headroom, "READY_TOKENS", 40 * 16)
    monkeypatch.setattr(headroom, "QUIET_S", 0.01)
    memory = mmap.mmap(-1, 2 * 100 * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    try:
        memory.madvise(23, 0, 1)
    except OSError:
        pytest.skip("this Linux has no MADV_POPULATE_WRITE")
    tensor = torch.frombuffer(memory, dtype=torch.uint8).view(2, 100, -1)
    tensor[:, :3] = 7
    pool = BlockPool(100)
    with contextlib.closing(headroom.Headroom([tensor], pool)) as ready:
        wait_for(lambda: list(map(blocks_with_pages, tensor)) == [40, 40])
        pool.allocate(25)
        ready.note_step(is_idle=False)
        ready.note_step(is_idle=True)
        wait_for(lambda: list(map(blocks_with_pages, tensor)) == [65, 65])
    assert tensor[:, :3].eq(7).all()
    assert not tensor[:, 3:].any()


def test_only_workers_that_may_get_a_context_keep_any(tiny):
    cases = {}, {"attention.workers": 2}, {"attention.kv_disk": "1GB"}
    assert [local_layout(tiny, own).attention.may_fetch for own in cases] == [False, True, True]
