"""A share whose size or budget changes. The GPU's memory is simulated, and counted in experts."""

import contextlib
import weakref

import pytest
import torch

from bench.harness.bare_workers import worker_settings
from moesaic.protos.errors import ConfigError
from moesaic.protos.process.silence import progress_count
from moesaic.workers.experts.store import loader, resident
from moesaic.workers.experts.store import tier as tiers
from moesaic.workers.experts.store.interface import budgets_on, open_store, resolve_budget
from moesaic.workers.experts.store.resizable import ResizableStore
from moesaic.workers.experts.store.tier import Budget
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.kernels.memory import CPU
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import write_granite
from tests.workers.kernels.operations import random_ids

pytestmark = pytest.mark.usefixtures("cache_home")
LAYERS, EXPERTS, GIB = 3, 40, 1 << 30
CUDA = torch.device("cuda")


def first(count):
    """That many experts of each layer."""
    return [(layer, expert) for layer in range(LAYERS) for expert in range(count)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_model(write_granite(tmp_path_factory.mktemp("wide"), num_local_experts=EXPERTS))


class Machine(contextlib.ExitStack):
    """As with torch on a GPU, the driver counts freed memory as used until the cache is emptied."""

    def __init__(self, model, monkeypatch):
        super().__init__()
        self.model, self.kernels = model, load_kernels("auto", torch.float32, 1)
        self.expert_bytes = self.kernels.expert_bytes(model.weights.moe_layers[0].expert_format)
        self.reader_bytes = loader.reader_bytes(model)
        self.whole = open_store(model, self.kernels, first(EXPERTS))
        self.total = self.live = self.cached = self.peak = self.reads = 0
        self._monkeypatch, self._read = monkeypatch, loader.read_expert
        monkeypatch.setattr(loader, "read_expert", self._count_read)
        monkeypatch.setattr(resident, "allocate", lambda shape, dtype, device: self._allocate(shape, dtype))

    def on_gpu(self, held, experts):
        """A GPU with room for that many, of which a layer's worth must stay free."""
        self.total = experts + EXPERTS
        self._monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(self, "cached", 0))
        self._monkeypatch.setattr(
            torch.cuda, "mem_get_info", lambda device: ((self.total - self.live - self.cached) * self.expert_bytes, 0)
        )
        self._monkeypatch.setattr(
            tiers,
            "allocate",
            lambda shape, dtype, device: self._allocate(shape, dtype) if device == CUDA else torch.zeros(shape).byte(),
        )
        self.budgets = [Budget("hbm", CUDA, None, EXPERTS * self.expert_bytes), *self.dram(4)]
        return self.open(held, self.budgets)

    def dram(self, experts):
        """With room for the most readers' buffers."""
        return [Budget("dram", CPU, experts * self.expert_bytes + loader.MAX_READERS * self.reader_bytes)]

    def open(self, held, budgets):
        share = ResizableStore(self.model, self.kernels, held, budgets)
        self.callback(lambda: share.store.close())
        return share

    def experts_in(self, share, tier):
        return share.store.measure()[tier].resident_bytes // self.expert_bytes

    def check(self, share):
        """Every expert gives the bits that it gives in memory."""
        for layer in [*range(LAYERS)] * 2:
            ids, rows = random_ids(200, EXPERTS, 3), torch.randn(200, self.model.spec.width)
            actual, expected = torch.zeros(2, int((ids >= 0).sum()), rows.shape[1])
            share.run(layer, rows, ids, actual)
            self.whole.run(layer, rows, ids, expected)
            assert torch.equal(actual, expected)

    def _count_read(self, *arguments):
        self.reads += 1
        return self._read(*arguments)

    def _allocate(self, shape, dtype):
        tensor, count = torch.zeros(shape, dtype=dtype), shape[0]
        self.live += count
        self.cached = max(self.cached - count, 0)
        self.peak = max(self.peak, self.live)
        weakref.finalize(tensor.untyped_storage(), self._free, count)
        return tensor

    def _free(self, count):
        self.live -= count
        self.cached += count


@pytest.fixture
def machine(model, monkeypatch):
    torch.manual_seed(0)
    with Machine(model, monkeypatch) as machine:
        yield machine


def test_a_share_that_grows_stays_in_hbm_while_it_fits(machine):
    share = machine.on_gpu(first(28), experts=100)
    machine.reads = 0
    share.hold(first(31), machine.budgets, keep_old=True)
    assert (list(share.store.measure()), machine.experts_in(share, "hbm"), machine.reads) == (["hbm"], 93, 9)
    machine.check(share)


def test_only_the_excess_goes_to_tiers_and_nothing_in_hbm_is_read_again(machine):
    share = machine.on_gpu(first(28), experts=100)
    machine.reads = 0
    share.hold(first(EXPERTS), machine.budgets, keep_old=True)
    assert (machine.experts_in(share, "hbm"), machine.reads) == (84, 0)
    machine.check(share)
    assert machine.experts_in(share, "hbm") == 90

    store = share.store
    machine.total += 1  # free memory is never quite the same
    share.hold(first(EXPERTS), machine.budgets, keep_old=False)
    assert share.store is store

    del store
    machine.reads = 0
    share.hold(first(28), machine.budgets, keep_old=False)
    assert list(share.store.measure()) == ["hbm"]
    assert machine.reads < 42  # of 84
    machine.check(share)
    assert machine.peak <= machine.total


def test_a_share_that_shrank_grows_back_into_the_memory_that_torch_has_cached(machine):
    share = machine.on_gpu(first(28), experts=100)
    share.hold(first(2), machine.budgets, keep_old=False)
    machine.cached = 78
    share.hold(first(28), machine.budgets, keep_old=False)
    assert (list(share.store.measure()), machine.experts_in(share, "hbm"), machine.cached) == (["hbm"], 84, 0)


def test_a_gpu_that_starts_in_tiers_keeps_its_hbm_when_its_dram_budget_changes(machine):
    share = machine.on_gpu(first(EXPERTS), experts=100)
    before = machine.experts_in(share, "hbm")
    share.hold(first(EXPERTS), [machine.budgets[0], *machine.dram(20)], keep_old=False)
    assert share.store.measure()["dram"].budget_bytes == machine.dram(20)[0].size_bytes
    assert machine.experts_in(share, "hbm") == before == 90
    machine.check(share)


@pytest.mark.parametrize(
    ("role", "attention_bytes", "all_gib", "free_gib", "taken_gib"),
    [("DeepSeek-V3 after a loss", 0, 62.8, 69.9, 57.1), ("gpt-oss-120b colocated", 2 * GIB, 67, 72.3, 0)],
)
def test_published_models_that_fit_an_h100_get_it(
    model, monkeypatch, role, attention_bytes, all_gib, free_gib, taken_gib
):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int((free_gib - taken_gib) * GIB), 0))
    budget = budgets_on(CUDA, worker_settings(model.folder, "cuda"), attention_bytes)[0]
    assert resolve_budget(budget, int(all_gib * GIB), int(taken_gib * GIB)).size_bytes == int(all_gib * GIB)


def test_an_expert_worker_leaves_room_for_links_until_it_has_some(model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (73 * GIB, 0))
    budget = budgets_on(CUDA, worker_settings(model.folder, "cuda"), awaits_links=True)[0]
    assert resolve_budget(budget, 69 * GIB).size_bytes == 63 * GIB


@pytest.mark.parametrize("starts_with", [EXPERTS, 10], ids=["started in tiers", "grew into tiers"])
def test_a_tiered_worker_follows_a_new_budget(machine, starts_with):
    share = machine.open(first(starts_with), machine.dram(30))
    for experts in (30, 90, 45, 6, 60):
        [budget] = machine.dram(experts)
        share.hold(first(EXPERTS), [budget], keep_old=False)
        machine.check(share)
        tier = share.store.measure()["dram"]
        assert tier.budget_bytes == budget.size_bytes
        assert experts * machine.expert_bytes <= tier.resident_bytes <= budget.size_bytes - machine.reader_bytes
    with pytest.raises(ConfigError, match="running one expert at a time takes"):
        share.hold(first(EXPERTS), [Budget("dram", CPU, 100)], keep_old=False)


def test_a_cpu_worker_that_outgrows_its_budget_keeps_what_it_has(machine):
    share = machine.open(first(20), machine.dram(60))
    machine.reads = 0
    share.hold(first(EXPERTS), machine.dram(60), keep_old=True)
    assert (machine.experts_in(share, "dram"), machine.reads) == (60, 0)


def test_loads_and_moves_count_as_progress_and_calls_do_not(machine):
    counts = [progress_count()]
    share = machine.open(first(5), machine.dram(60))
    counts.append(progress_count())
    share.hold(first(6), machine.dram(60), keep_old=False)
    counts.append(progress_count())
    tiered = machine.open(first(EXPERTS), machine.dram(6))
    counts.append(progress_count())
    machine.check(share)
    machine.check(tiered)
    assert [count - counts[0] for count in counts[1:3]] == [15, 15 + 18]
    assert progress_count() == counts[3] >= counts[2] + 6
