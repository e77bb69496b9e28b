"""The store with all three tiers. Without a GPU, the first is a second group in host memory."""

import contextlib
import errno
import json
import os
import shutil
import threading
from concurrent.futures import wait

import pytest
import torch

from bench.harness.device import DEVICE, device_kernels
from moesaic.protos.errors import CheckpointError, ConfigError
from moesaic.workers.experts.store.interface import open_store
from moesaic.workers.experts.store.loader import Loader
from moesaic.workers.experts.store.popularity_file import PopularityFile
from moesaic.workers.experts.store.tier import Budget
from moesaic.workers.kernels.memory import CPU
from moesaic.workers.models.checkpoint.read_bytes import buffer_bytes
from moesaic.workers.models.model import open_model
from tests.workers.kernels.operations import random_ids

pytestmark = pytest.mark.usefixtures("cache_home")
HELD = [(layer, expert) for layer in range(3) for expert in range(8)]


class Stores(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.model, self.kernels = open_model(folder), device_kernels(torch.float32)
        self.shard = folder / "model.safetensors"
        self.expert_bytes = self.kernels.expert_bytes(self.model.weights.moe_layers[0].expert_format)
        self.whole = open_store(self.model, self.kernels, HELD)

    def open(self, hbm_slots, dram_slots):
        reader_bytes = buffer_bytes(self.model.weights.moe_layers[0].experts[0].extents)
        budgets = [Budget("hbm", DEVICE, hbm_slots * self.expert_bytes)]
        budgets += [Budget("dram", CPU, dram_slots * self.expert_bytes + reader_bytes)]
        return self.enter_context(contextlib.closing(open_store(self.model, self.kernels, HELD, budgets)))

    def check(self, store, layer, ids):
        ids = torch.as_tensor(ids, dtype=torch.int32).to(DEVICE)
        rows = torch.randn(len(ids), self.model.spec.width, device=DEVICE)
        actual, expected = torch.zeros(2, int((ids >= 0).sum()), rows.shape[1], device=DEVICE)
        store.run(layer, rows, ids, actual)
        self.whole.run(layer, rows, ids, expected)
        assert torch.equal(actual, expected)


@pytest.fixture
def stores(tiny, tmp_path):
    torch.manual_seed(0)
    with Stores(shutil.copytree(tiny, tmp_path / "model")) as stores:
        yield stores


def run_mixed_calls(stores, store):
    """Returns how many experts they used."""
    uses = 0
    for step in range(90):
        ids = random_ids([1, 1, 2, 30][step // 3 % 4], 8, 3)
        stores.check(store, step % 3 if step < 60 else int(torch.randint(3, ())), ids)
        uses += len(ids[ids >= 0].unique())
    return uses


@pytest.mark.parametrize(("hbm", "dram"), [(1, 1), (2, 9), (9, 1), (6, 6), (12, 40)])
def test_every_tier_gives_the_same_bits_within_its_budget(stores, hbm, dram):
    store = stores.open(hbm, dram)
    uses = run_mixed_calls(stores, store)
    tiers = store.measure()
    assert all(0 < tiers[name].resident_bytes <= tiers[name].budget_bytes for name in ("hbm", "dram"))
    assert tiers["hbm"].hits + tiers["hbm"].misses == sum(tier.hits for tier in tiers.values()) == uses
    assert tiers["dram"].misses == tiers["ssd"].hits
    assert (tiers["ssd"].hits > 0) == (dram < len(HELD))


@pytest.mark.parametrize(("hbm", "dram"), [(2, 9), (6, 6), (12, 40)])
def test_some_prefetches_are_wanted_and_some_are_not(stores, hbm, dram):
    store = stores.open(hbm, dram)
    run_mixed_calls(stores, store)
    assert 0 < store.measure()["hbm"].prefetch_hits < store.measure()["hbm"].prefetches


@pytest.mark.parametrize(("hbm", "prefetches"), [(1, 0), (9, 1)], ids=["no slot to spare", "one slot to pass through"])
@pytest.mark.parametrize("is_wanted", [False, True])
def test_a_prefetch_takes_only_slots_that_are_not_in_use(stores, hbm, prefetches, is_wanted):
    store = stores.open(hbm, 1)
    stores.check(store, 0, [[0, -1, -1]] * 30)  # that expert is in HBM from the start
    assert store.measure()["hbm"].prefetches == prefetches
    stores.check(store, 1, [[expert if is_wanted else 0, -1, -1] for expert in range(8)])
    assert store.measure()["hbm"].prefetch_hits == (prefetches if is_wanted else 0)


@pytest.mark.parametrize(
    ("guess", "prefetched"), [([[5, 6, 7]], [5, 6]), ([[0, 6, 7]], [6, 7]), ([[5, 6, 7]] * 2, [5, 6, 7])]
)
def test_a_last_choice_is_prefetched_only_if_little_else_is_or_two_tokens_agree(stores, monkeypatch, guess, prefetched):
    store = stores.open(14, 12)  # which holds experts 0 to 4 of the first two layers
    monkeypatch.setattr(store._predictor, "guess", lambda layer, rows: torch.tensor(guess))
    stores.check(store, 0, [[0, 1, 2]])
    assert list(store._transfers.loads) == [(1, expert) for expert in prefetched]


def test_resident_experts_compute_while_a_missing_one_loads(stores, monkeypatch):
    store, computed = stores.open(9, 1), threading.Event()  # which holds experts 0 to 2 of each layer
    load, compute = Loader._load, stores.kernels.experts
    monkeypatch.setattr(Loader, "_load", lambda *arguments: computed.wait(30) and load(*arguments))
    monkeypatch.setattr(stores.kernels, "experts", lambda *arguments: (compute(*arguments), computed.set())[0])
    stores.check(store, 2, [[0, 7, 1]])
    assert (store.measure()["hbm"].hits, store.measure()["hbm"].misses) == (2, 1)


def test_the_popular_experts_are_there_after_a_restart_and_their_file_is_only_a_hint(stores, cache_home):
    def hits_of_a_new_store():
        with contextlib.closing(stores.open(4, 1)) as store:
            stores.check(store, 2, [[5, 6, 7]])
            return store.measure()["hbm"].hits

    assert [hits_of_a_new_store(), hits_of_a_new_store()] == [0, 3]
    [path] = cache_home.rglob("*.json")
    assert stores.model.popularity_names[0] in path.name
    assert json.loads(path.read_text())["version"] == 1
    for damage in ("", "[1]", '{"scores": [[1]]}', '{"scores": "x"}', json.dumps({"scores": [[None] * 8] * 3})):
        path.write_text(damage)
        assert hits_of_a_new_store() == 0
    shutil.rmtree(cache_home)
    cache_home.write_text("a file in the folder's place")
    assert hits_of_a_new_store() == 0


def test_experts_that_come_after_the_start_are_remembered_too(stores):
    with contextlib.closing(PopularityFile(stores.model, [])) as popularity:
        popularity.held = {(1, 2)}
        popularity.scores[1, 2:4] = 5
    with contextlib.closing(PopularityFile(stores.model, HELD)) as popularity:
        assert popularity.scores[1, 2:4].tolist() == [5, 0]


def test_a_file_system_without_direct_reads_still_serves(stores, monkeypatch):
    original, refused = os.open, []

    def refuse(path, flags, *rest, **options):
        if flags & os.O_DIRECT:
            refused.append(path)
            raise OSError(errno.EINVAL, "Invalid argument")
        return original(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", refuse)
    stores.check(stores.open(2, 1), 1, [[3, 4, 5]])
    assert set(refused) == {stores.shard}


def truncate(shard):
    os.truncate(shard, shard.stat().st_size - 1)


def replace(shard):
    shard.with_name("new").write_bytes(bytes(shard.stat().st_size))
    shutil.copystat(shard, shard.with_name("new"))
    shard.with_name("new").replace(shard)


def overwrite(shard):
    with shard.open("r+b") as file:
        file.write(bytes(shard.stat().st_size))


def make_unreadable(shard):
    shard.unlink()
    shard.mkdir()  # permissions do not stop root


@pytest.mark.parametrize("damage", [truncate, replace, overwrite, make_unreadable, os.unlink])
def test_a_damaged_shard_is_named(stores, damage):
    store = stores.open(4, 2)
    damage(stores.shard)
    with pytest.raises(CheckpointError, match=f"shard {stores.shard}"):
        stores.check(store, 1, [[3, 4, 5], [6, 7, 0]])


def test_a_failed_read_spoils_no_slot(stores, monkeypatch):
    store = stores.open(8, 8)
    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", lambda *arguments: os.read(-1, 1))
        for layer in (0, 1, 0):
            with pytest.raises(CheckpointError, match="cannot read shard"):
                stores.check(store, layer, [[3, 4, 5], [6, 7, 0]])
        wait([load.future for load in store._transfers.loads.values()])
    for layer in (2, 0, 1, 2):
        stores.check(store, layer, [[3, 4, 5], [6, 7, 0]])


def test_a_budget_below_one_expert_is_refused(stores):
    with pytest.raises(ConfigError, match=r"experts\.dram is .* running one expert at a time takes"):
        stores.open(2, 0)
