"""A tier's folder: its budget, its order of eviction, and what damage does to it."""

import fcntl
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b

import pytest
from xxhash import xxh3_64

from moesaic.workers.attention.cache.items import Item
from moesaic.workers.attention.kv_tiers import janitor, ledger
from moesaic.workers.attention.kv_tiers.file_store import FileStore
from moesaic.workers.models.checkpoint.read_tensors import new_read_buffer
from tests.support.clusters import wait_for

SIZES = [5000, 20000]
FILE_BYTES = 8192  # of the first


def store_in(folder, files=10, namespace=b"model"):
    return FileStore(folder, files * FILE_BYTES, namespace, SIZES)


def item(number, pool=0):
    return Item(pool, b"%d" % number)


def content(own):
    return (own.key * SIZES[own.pool])[: SIZES[own.pool]]


def write(store, own):
    buffer = new_read_buffer(1 << 15)
    buffer[: SIZES[own.pool]] = content(own)
    store.write(own, buffer)


def has_whole(store, own):
    buffer = new_read_buffer(1 << 15)
    found = store.read(own, buffer)
    assert not found or buffer[: SIZES[own.pool]] == content(own)
    return found


def blocks(store):
    return [path for path in store.path.iterdir() if path.name != "ledger"]


def test_version_1_has_this_form(tmp_path):
    write(store_in(tmp_path), item(7))
    name = blake2b(b"model\0" + b"7", digest_size=20).hexdigest()
    stored = (tmp_path / "blocks.v1" / name).read_bytes()
    assert stored == b"7" * 5000 + bytes(3184) + xxh3_64(name.encode() + b"7" * 5000).digest()


def test_only_its_owner_can_read_it_and_another_namespace_finds_nothing(tmp_path):
    store = store_in(tmp_path)
    write(store, item(1))
    assert has_whole(store_in(tmp_path), item(1))
    assert not store_in(tmp_path, namespace=b"other").has(item(1))
    assert not store.has(item(1, pool=1))
    assert [stat.S_IMODE(path.stat().st_mode) for path in (store.path, *blocks(store))] == [0o700, 0o600]


def test_a_folder_of_another_user_is_neither_read_nor_written(tmp_path, monkeypatch):
    store = store_in(tmp_path)
    write(store, item(1))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not has_whole(store, item(1))
    with pytest.raises(OSError, match="another user"):
        write(store, item(2))


def test_what_was_used_longest_ago_goes_first(tmp_path):
    store = store_in(tmp_path, files=30)
    for number in range(60):
        write(store, item(number))
        store.touch(item(0))
    assert [number for number in range(60) if store.has(item(number))] == [0, *range(31, 60)]


def test_several_writers_never_pass_the_budget_together(tmp_path):
    def fill(first):
        store = store_in(tmp_path, files=12)
        for number in range(first, first + 40):
            write(store, item(number, pool=number % 5 // 4))
            folder = os.open(store.path, os.O_RDONLY)
            with ledger.locked(folder):
                assert sum(path.stat().st_size for path in blocks(store)) <= 12 * FILE_BYTES
            os.close(folder)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(fill, [0, 20, 100]))


def test_a_smaller_budget_holds_from_the_first_write(tmp_path):
    for number in range(10):
        write(store_in(tmp_path), item(number))
    write(store := store_in(tmp_path, files=3), item(10))
    assert len(blocks(store)) == 3


@pytest.mark.parametrize("damage", ["flipped", "cut short", "zeroed", "another item's"])
def test_a_damaged_file_is_a_miss_and_is_deleted(tmp_path, damage):
    store = store_in(tmp_path)
    write(store, item(1))
    [path] = blocks(store)
    write(store, item(2))
    [other] = set(blocks(store)) - {path}
    stored = path.read_bytes()
    path.write_bytes(
        {
            "flipped": stored[:99] + b"0" + stored[100:],
            "cut short": stored[:4096],
            "zeroed": bytes(len(stored)),
            "another item's": other.read_bytes(),
        }[damage]
    )
    assert not has_whole(store, item(1))
    assert (store.damaged, blocks(store)) == (1, [other])


@pytest.mark.parametrize("loss", ["folder", "blocks", "ledger", "ledger's text"])
def test_anything_may_be_deleted_while_it_is_in_use(tmp_path, loss):
    store = store_in(tmp_path / "kv", files=4)
    for number in range(4):
        write(store, item(number))
    if loss == "folder":
        shutil.rmtree(tmp_path / "kv")
    elif loss == "ledger's text":
        (store.path / "ledger").write_text("1")
    else:
        for path in blocks(store) if loss == "blocks" else [store.path / "ledger"]:
            path.unlink()
    for number in range(4, 8):
        write(store, item(number))
    assert len(blocks(store)) == 4
    assert all(has_whole(store, item(number)) for number in range(4, 8))


def test_the_janitor_frees_the_dram_tier_only_after_its_last_worker(tmp_path):
    tier = tmp_path / "tier"
    tier.mkdir()
    workers = [os.open(tmp_path, os.O_RDONLY) for _ in range(2)]
    for parent in workers:
        janitor.keep_while_open(parent, tier)
    wait_for((tmp_path / "janitor").exists)
    os.close(workers[0])
    assert tier.exists()
    fcntl.flock(workers[1], fcntl.LOCK_UN)
    wait_for(lambda: not tier.exists())
    os.close(workers[1])
