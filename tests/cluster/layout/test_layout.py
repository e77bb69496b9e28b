from collections import Counter
from dataclasses import replace

import pytest
import torch

from moesaic.cluster.cli.reports.model_notes import notes_on_workers
from moesaic.cluster.config.loader import load_config
from moesaic.cluster.layout.free_capacity import FreeCapacity
from moesaic.cluster.layout.initial import lay_out
from moesaic.cluster.layout.node_assignment import Node
from moesaic.cluster.machine.limits import usable_bytes
from moesaic.protos.contracts.settings import RoceSettings
from moesaic.protos.errors import ConfigError
from moesaic.workers.models.model import open_model
from tests.cluster.layout.large_models import enlarged
from tests.support.checkpoints import write_granite

GIB = 1 << 30
SMALL = [Node("a", "host-a", 2, 8 * GIB)]


@pytest.fixture
def lay(tiny):
    return lambda nodes, *overrides: lay_out(load_config(None, overrides), open_model(tiny), nodes)


def test_the_default_fits_two_cores_and_leaves_memory(lay):
    layout = lay(SMALL)
    assert [worker.need.role for worker in layout.workers] == ["attention", "expert", "expert"]
    assert all(worker.settings.threads <= 2 for worker in layout.workers)
    assert sum(worker.need.memory_bytes for worker in layout.workers) < 4 * GIB


def test_workers_spread_over_the_nodes_that_offer_cores(lay):
    nodes = [Node("head", "h", 0, 64 * GIB), Node("a", "a", 8, 8 * GIB), Node("b", "b", 8, 8 * GIB)]
    layout = lay(nodes, "attention.workers=2", "experts.workers=4")
    assert Counter((worker.need.role, worker.node.id) for worker in layout.workers) == {
        ("attention", "a"): 1,
        ("attention", "b"): 1,
        ("expert", "a"): 2,
        ("expert", "b"): 2,
    }


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        (
            "attention.kv_cache=1TB",
            r"memory: attention-0 needs 931.7 GiB \(attention.kv_cache is 931.3 GiB\).* 8.0 GiB",
        ),
        ("experts.workers=100", r"not enough memory: expert-\d+ needs .* all 101 workers"),
        ("attention.kv_cache=2", "attention.kv_cache is 2 bytes, less than one block"),
        ("experts.dram=1KiB", "experts.dram is 1.0 KiB, and running one expert at a time takes"),
        ("experts.copies=3", "experts.copies is 3, but there are only 2 expert workers"),
        ("autoscale={enabled: true, attention: {min: 5}}", "autoscale.attention.min is 5, which is above its max of 4"),
        ("autoscale.enabled=true experts.workers=5", "experts.workers is 5, which is above the autoscale.experts.max"),
        ("max_model_len=5000", "5000, but the model's context is 4096"),
    ],
)
def test_what_can_never_fit_is_named(lay, override, cause):
    with pytest.raises(ConfigError, match=cause):
        lay(SMALL, *([override] if "{" in override else override.split()))


@pytest.mark.parametrize("workers", [0, 2])
def test_experts_that_outgrow_their_node_share_what_it_has_left(tiny, workers):
    model, config = open_model(tiny), load_config(None, [f"experts.workers={workers}"])
    model = replace(model, weights=replace(model.weights, layers=tuple(map(enlarged, model.weights.layers))))
    layout = lay_out(config, model, SMALL)
    budgets = [worker.settings.dram_bytes for worker in layout.workers if worker.need.dram_bytes]
    assert len(budgets) == max(workers, 1)
    assert 4 * GIB < sum(budgets) < sum(worker.need.memory_bytes for worker in layout.workers) < 7 * GIB
    assert all(w.settings.dram_bytes is None for w in lay_out(config, model, [Node("a", "a", 2, 64 * GIB)]).workers)


def test_a_later_worker_goes_where_there_is_room_and_avoids_a_given_node(tiny):
    config = load_config(None, ["attention.kv_cache=3GiB"])
    layout, nodes = lay_out(config, open_model(tiny), SMALL), [*SMALL, Node("b", "host-b", 2, 4 * GIB)]
    workers = list(layout.workers)
    assert FreeCapacity(config, layout, nodes, workers, 2).assign_node("attention", 1, avoided={"b"}).node.id == "a"
    while worker := FreeCapacity(config, layout, nodes, workers, 2).assign_node("attention", len(workers)):
        workers.append(worker)
    assert [(w.settings.id, w.settings.host) for w in workers[3:]] == [
        ("attention-3", "host-b"),
        ("attention-4", "host-a"),
    ]


def test_a_survivor_takes_only_the_memory_that_its_node_has_left(lay):
    layout = lay(SMALL)
    room, survivor = FreeCapacity(load_config(), layout, SMALL, layout.workers[:2], 2), layout.workers[1]
    assert room.dram_budget(survivor, GIB) is None
    assert 2 * GIB < room.dram_budget(survivor, 20 * GIB) < 7 * GIB


@pytest.mark.parametrize(
    ("membership", "folder", "limit_file", "statistics"),
    [
        ("0::/slice/job", "slice", "memory.max", "anon 100\nfile 9000\nshmem 50"),
        ("4:memory:/slice/job", "memory/slice", "memory.limit_in_bytes", "total_rss 150\ntotal_cache 9000"),
    ],
)
def test_a_limit_on_any_cgroup_above_bounds_the_memory(tmp_path, membership, folder, limit_file, statistics):
    group = tmp_path / "sys/fs/cgroup" / folder
    files = {tmp_path / "proc/self/cgroup": membership, group / limit_file: "10000", group / "job" / limit_file: "max"}
    for path, text in (files | {group / "memory.stat": statistics, group / "job/memory.stat": statistics}).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert usable_bytes(tmp_path) == 9500 - 150


def gpu_nodes(*counts):
    return [Node(f"n{index}", f"n{index}", 32, 256 * GIB, gpus) for index, gpus in enumerate(counts)]


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        (1, [], "1 attention cuda"),
        (2, [], "1 attention cuda, 1 expert cuda"),
        (8, [], "2 attention cuda, 6 expert cuda"),
        (8, ["attention.workers=3"], "3 attention cuda, 5 expert cuda"),
        (8, ["attention.workers=8"], "8 attention cuda"),
        (8, ["experts.workers=0"], "8 attention cuda"),
        (8, ["experts.workers=7"], "1 attention cuda, 7 expert cuda"),
        (2, ["experts.device=cpu"], "2 attention cuda, 2 expert cpu"),
        (1, ["experts.workers=3"], "1 attention cuda, 3 expert cpu"),
        (4, ["attention.device=cpu"], "1 attention cpu, 2 expert cpu"),
        (4, ["attention.device=cpu", "experts.device=cuda"], "1 attention cpu, 4 expert cuda"),
    ],
)
def test_auto_uses_every_gpu(lay, gpus, overrides, expected):
    counts = Counter((w.need.role, w.settings.device) for w in lay(gpu_nodes(gpus), *overrides).workers)
    assert ", ".join(f"{count} {role} {device}" for (role, device), count in counts.items()) == expected


def test_no_node_gives_more_gpus_than_it_has(lay):
    layout = lay(gpu_nodes(0, 1, 5), "exchange.roce={cards: mlx5_0, traffic_class: 106}")
    assert Counter(worker.node.id for worker in layout.workers) == {"n1": 1, "n2": 5}
    assert {worker.settings.roce for worker in layout.workers} == {RoceSettings("mlx5_0", None, 106)}
    assert layout.attention.kv_cache_may_shrink


@pytest.mark.parametrize(
    ("gpus", "overrides", "cause"),
    [
        (0, ["attention.device=cuda"], "not enough GPUs: 1 attention and 0 expert workers need one each, .* has 0"),
        (0, ["experts.device=cuda"], "not enough GPUs"),
        (8, ["experts.workers=8"], "1 attention and 8 expert workers need one each, and the Ray cluster has 8"),
        (1, ["experts.workers=0", "experts.device=cpu"], "colocated experts are on the attention's cuda"),
        (0, ["exchange.link=nccl"], "needs both pools on GPUs"),
        (0, ["exchange.link=ipc"], "exchange.link is ipc, which needs both pools on GPUs"),
        (2, ["exchange.link=ipc", "exchange.format=compact"], "ipc, which has only exchange.format=exact"),
        (1, ["activations=int8"], "activations is int8, which needs a checkpoint with int4 or int8 weights"),
        (1, ["activations=fp8"], "activations is fp8, which needs a checkpoint with FP8 weights"),
        (1, ["experts.hbm=1KiB"], "experts.hbm is 1.0 KiB"),
    ],
)
def test_what_the_gpus_can_never_give_is_named(lay, gpus, overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        lay(gpu_nodes(gpus), *overrides)


@pytest.mark.parametrize(
    ("gpus", "overrides", "dtype"),
    [(2, [], "float16"), (0, [], "float32"), (1, ["experts.device=cpu"], "float32"), (0, ["dtype=float16"], "float16")],
)
def test_a_float16_checkpoint_keeps_its_dtype_where_all_workers_have_gpus(tmp_path, gpus, overrides, dtype):
    model = open_model(write_granite(tmp_path, torch.float16))
    workers = [own.settings for own in lay_out(load_config(None, overrides), model, gpu_nodes(gpus)).workers]
    assert {worker.dtype for worker in workers} == {dtype}
    assert {worker.pools_share_device for worker in workers} == {gpus != 1}
    assert bool(notes_on_workers(workers)) == (overrides == ["dtype=float16"])


def nodes_by_group(layout):
    groups = range(len(layout.placements))
    return [sorted({own.node.id for own in layout.workers if own.need.group == group}) for group in groups]


@pytest.mark.parametrize(
    ("nodes", "overrides", "expected"),
    [
        (gpu_nodes(8, 8), ["groups=2"], [["n0"], ["n1"]]),
        (gpu_nodes(8, 8), ["groups=4"], [["n0"], ["n1"], ["n0"], ["n1"]]),
        (gpu_nodes(8, 8, 8), ["groups=2"], [["n0", "n1"], ["n1", "n2"]]),
        (gpu_nodes(8, 8, 8, 8), ["groups=2", "attention.workers=2", "experts.workers=6"], [["n0"], ["n1"]]),
        (gpu_nodes(0, 0, 0, 0), ["groups=2"], [["n0", "n1"], ["n2", "n3"]]),
        (gpu_nodes(0, 0), ["groups=3"], [["n0"], ["n1"], ["n0"]]),
    ],
)
def test_a_group_keeps_to_nodes_of_its_own_as_far_as_it_can(lay, nodes, overrides, expected):
    assert nodes_by_group(lay(nodes, *overrides)) == expected


def test_each_group_has_its_share_of_the_gpus_and_a_placement_on_its_own_workers(lay):
    layout = lay(gpu_nodes(8, 8, 1), "groups=2", "experts.copies=2")
    assert len({worker.settings.id for worker in layout.workers}) == 16
    for group, placement in enumerate(layout.placements):
        own = [worker for worker in layout.workers if worker.need.group == group]
        assert Counter(worker.need.role for worker in own) == {"attention": 2, "expert": 6}
        assert placement.worker_ids == {worker.settings.id for worker in own if worker.need.role == "expert"}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["groups=3"], "1 attention and 0 expert workers in each of 3 groups need one each, and the Ray cluster has 2"),
        (["groups=2", "autoscale={enabled: true, groups.max: 1}"], "groups is 2, which is above the autoscale.groups"),
        (["autoscale={enabled: true, groups: {min: 3, max: 2}}"], "autoscale.groups.min is 3, which is above its max"),
        (["groups=0"], "groups must be a whole number from 1 to 256"),
    ],
)
def test_groups_that_can_never_run_are_named(lay, overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        lay(gpu_nodes(2), *overrides)
