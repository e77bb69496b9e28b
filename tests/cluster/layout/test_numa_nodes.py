"""The first workers on machines with several NUMA nodes, in `serve` and in `plan`."""

import json
from dataclasses import replace

import pytest

from moesaic.cluster.config.loader import load_config
from moesaic.cluster.layout.beside import lay_out_all
from moesaic.cluster.layout.initial import lay_out
from moesaic.cluster.layout.node_assignment import Node
from moesaic.workers.models.model import open_model
from tests.cluster.layout.large_models import enlarged
from tests.support.numa_machines import GIB, numa_machine
from tests.support.plans import plan

COLOCATED = "experts.workers=0"


@pytest.fixture(scope="module")
def model(tiny):
    return open_model(tiny)


@pytest.fixture(scope="module")
def large(model):
    """With 6 GiB of experts in each layer."""
    return replace(model, weights=replace(model.weights, layers=tuple(map(enlarged, model.weights.layers))))


def lay(model, nodes, *settings):
    return lay_out(load_config(None, settings), model, nodes)


def bindings(layout, role):
    """For each worker, its node, its NUMA nodes and its threads, such as "a01:64"."""
    own = [worker for worker in layout.workers if worker.need.role == role]
    names = (f"{w.node.id}{''.join(str(numa.number) for numa in w.need.numa)}:{w.settings.threads}" for w in own)
    return " ".join(sorted(names))


@pytest.mark.parametrize(
    ("count", "settings", "attention", "experts"),
    [
        (2, "", "a01:64", "a0:32 a1:32"),
        (4, "", "a0123:128", "a0:32 a1:32 a2:32 a3:32"),
        (4, COLOCATED, "a0:32 a1:32 a2:32 a3:32", ""),
        (2, f"{COLOCATED} attention.workers=1", "a01:64", ""),
        (4, "experts.workers=2", "a0123:128", "a01:64 a23:64"),
        (4, "experts.workers=3", "a0123:128", "a0123:86 a0123:86 a0123:86"),
        (2, f"{COLOCATED} attention.workers=3", "a0:16 a0:16 a1:32", ""),
        (2, f"{COLOCATED} groups=2", "a0:32 a1:32", ""),
        (4, "groups=2", "a01:64 a23:64", "a0:32 a1:32 a2:32 a3:32"),
        (4, "experts.threads=8", "a0123:128", "a01:8 a23:8"),
        (2, "experts.threads=100", "a01:64", "a01:100 a01:100"),
        (4, "experts.dram=1GiB", "a0123:128", "a01:64 a23:64"),
        (4, "cpu_workers_per_node=2", "a0123:128", "a01:64 a23:64"),
        (6, "autoscale.enabled=true", "a012345:192", "a01:64 a23:64 a45:64"),
        (4, "bind_numa=false", "a:256", "a:256 a:256"),
    ],
)
def test_each_pool_divides_the_numa_nodes(model, count, settings, attention, experts):
    layout = lay(model, [numa_machine(count)], *settings.split())
    assert (bindings(layout, "attention"), bindings(layout, "expert")) == (attention, experts)
    assert layout.attention.shares_cores == bool(experts)


def test_several_machines_get_a_worker_for_each_of_their_numa_nodes(model):
    nodes = [numa_machine(2), numa_machine(4, cores=8, name="b"), Node("c", "c", 16, 64 * GIB)]
    assert bindings(lay(model, nodes), "expert") == "a0:32 a1:32 b0:8 b1:8 b2:8 b3:8 c:16"


def test_there_are_no_more_expert_workers_than_a_layer_has_experts(model):
    layout = lay(model, [numa_machine(2 * model.spec.experts, cores=4)])
    assert [len(worker.need.numa) for worker in layout.workers[1:]] == [2] * model.spec.experts


def test_gpu_workers_are_not_bound_but_their_experts_on_cpus_are(model):
    nodes = [numa_machine(4, gpus=1)]
    assert bindings(lay(model, nodes), "attention") == "a:1"
    layout = lay(model, nodes, "experts.device=cpu")
    assert (bindings(layout, "attention"), bindings(layout, "expert")) == ("a:1", "a0:32 a1:32 a2:32 a3:32")


@pytest.mark.parametrize(
    ("share", "attention"), [(1.5, "a0:32 a1:32 a2:32 a3:32"), (0.8, "a01:64 a23:64"), (0.4, "a0123:128")]
)
def test_there_are_only_as_many_copies_of_a_model_as_fit_in_memory(large, share, attention):
    model_gib = 6 * len(large.weights.layers)
    layout = lay(large, [numa_machine(4, gib=int(share * model_gib))], COLOCATED)
    assert (bindings(layout, "attention"), layout.has_tiers) == (attention, False)


def test_a_copy_must_fit_its_own_numa_node(large):
    machine = numa_machine(2, gib=256)
    lopsided = replace(machine, numa=(machine.numa[0], replace(machine.numa[1], memory_bytes=4 * GIB)))
    assert bindings(lay(large, [lopsided], COLOCATED), "attention") == "a01:64"


def test_experts_in_tiers_keep_within_each_numa_node(large):
    layout = lay(large, [numa_machine(4, gib=3)])
    spread_bytes = layout.first("attention").need.memory_bytes / 4
    assert layout.has_tiers
    assert [spread_bytes + worker.need.memory_bytes < 3 * GIB for worker in layout.workers[1:]] == [True] * 4


@pytest.mark.parametrize(("share", "copies"), [(4, 2), (1.5, 1)])
def test_the_copies_of_one_model_leave_room_for_another(large, share, copies):
    machine = numa_machine(2, gib=int(share * 6 * len(large.weights.layers)))
    layouts = lay_out_all([(load_config(None, [COLOCATED]), large)] * 2, [machine])
    assert [(len(layout.workers), layout.has_tiers) for layout in layouts] == [(copies, False)] * 2


def test_the_odd_workers_of_two_deployments_go_to_different_numa_nodes(model):
    layouts = lay_out_all([(load_config(None, [COLOCATED, "attention.workers=3"]), model)] * 2, [numa_machine(2)])
    assert sorted(worker.need.numa[0].number for own in layouts for worker in own.workers) == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("concurrency", [1, 5, 256])
@pytest.mark.parametrize(("count", "nodes"), [(2, 1), (8, 1), (4, 2)])
def test_serve_binds_the_workers_of_a_plan_as_the_plan_says(model, tmp_path, count, nodes, concurrency):
    sizes = {"hidden_size": 2048, "intermediate_size": 768, "num_hidden_layers": 24, "num_local_experts": 128}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 4, "num_experts_per_tok": 8}
    config = json.loads((model.folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | sizes))
    (tmp_path / "machine.yaml").write_text(f"{{cores: 64, memory: 1TiB, numa_nodes: {count}, nodes: {nodes}}}")
    options = [
        "--hardware",
        tmp_path / "machine.yaml",
        "--concurrency",
        concurrency,
        "--output",
        tmp_path / "plan.yaml",
    ]
    figures = plan(tmp_path, *options)
    machines = [numa_machine(count, 64 // count, 1024 // count, str(name)) for name in range(figures["nodes_used"])]
    workers = lay_out(load_config(tmp_path / "plan.yaml"), model, machines).workers
    assert [len(worker.need.numa) for worker in workers] == [figures[w.need.role.key]["numa_nodes"] for w in workers]
    assert concurrency < 256 or len(workers) >= count * figures["nodes_used"]
