from hypothesis import given
from hypothesis import strategies as st

from moesaic.cluster.layout.node_assignment import Node, NodePacker, Resources, assign_nodes
from moesaic.protos.contracts.roles import Role
from moesaic.protos.errors import ConfigError

MACHINES = st.tuples(st.integers(0, 8), st.integers(0, 100), st.integers(0, 2))
NODES = st.lists(MACHINES, min_size=1, max_size=4).map(
    lambda machines: [Node(str(number), "host", *machine) for number, machine in enumerate(machines)]
)
SIZES = st.integers(0, 20)
WORKER = st.builds(Resources, st.sampled_from(Role), st.sampled_from(["cpu", "cuda"]), SIZES, SIZES, st.none())
LIMITED = st.builds(Resources, st.sampled_from(Role), st.just("cpu"), SIZES, SIZES, st.integers(1, 2))


def has_room(node, workers):
    """Whether the node can take the last of these workers beside the others."""
    new = workers[-1]
    in_pool = [worker for worker in workers if worker.role.attends == new.role.attends]
    return (
        node.cpus > 0
        and sum(worker.memory_bytes for worker in workers) <= node.memory_bytes
        and sum(worker.gpus for worker in workers) <= node.gpus
        and len(in_pool) <= (new.max_per_node or len(in_pool))
    )


@given(NODES, st.lists(WORKER | LIMITED, max_size=12), st.sets(st.sampled_from("0123")))
def test_a_worker_gets_a_node_if_any_has_room_and_an_avoided_one_only_if_no_other_has(nodes, workers, avoided):
    packer = NodePacker(nodes)
    on_node = {node: [] for node in nodes}
    for worker in workers:
        with_room = [node for node in nodes if has_room(node, [*on_node[node], worker])]
        preferred = [node for node in with_room if node.id not in avoided]
        chosen = packer.choose_node(worker, avoided)
        assert chosen in (preferred or with_room or [None])
        if chosen:
            packer.add(worker, chosen)
            on_node[chosen].append(worker)


@given(NODES, st.lists(WORKER, max_size=6))
def test_the_first_workers_all_fit_their_nodes_or_are_refused(nodes, workers):
    by_name = {f"worker-{number}": worker for number, worker in enumerate(workers)}
    try:
        node_of = assign_nodes(by_name, nodes, "")
    except ConfigError:
        assert not any(node.cpus and (not workers or has_room(node, workers)) for node in nodes)
        return
    assert node_of.keys() == by_name.keys()
    for node in set(node_of.values()):
        assert has_room(node, [worker for name, worker in by_name.items() if node_of[name] == node])


@given(st.integers(1, 5), st.integers(1, 20))
def test_equal_workers_spread_evenly_over_equal_nodes(node_count, worker_count):
    nodes = [Node(str(number), "host", 4, 100) for number in range(node_count)]
    workers = {str(number): Resources(Role.EXPERT, "cpu", 1) for number in range(worker_count)}
    chosen = list(assign_nodes(workers, nodes, "").values())
    counts = [chosen.count(node) for node in nodes]
    assert max(counts) - min(counts) <= 1
