"""The Ray cluster's nodes, and asking for more."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import ray
from ray.exceptions import RayError
from ray.experimental import internal_kv

from moesaic.cluster.controller.processes.interfaces import Result
from moesaic.cluster.layout.node_assignment import Node, Resources
from moesaic.cluster.machine.limits import usable_bytes, usable_cores
from moesaic.cluster.machine.numa import find_numa_nodes, worth_binding
from moesaic.cluster.runtime.actor_host import result_of
from moesaic.cluster.runtime.ray_session import ray_failure
from moesaic.cluster.user_io.terminal import say
from moesaic.protos.errors import ConfigError, MoesaicError

Shape: TypeAlias = dict[str, Any]  # amounts of Ray's resources, by name
Bundle: TypeAlias = tuple[Shape, dict[str, str]]  # resources, and the labels of a node for them

_NODES_TIMEOUT_S = 3600
_NOT_IN = 2  # of Ray's label operators
_ROUTER_BYTES = 450 << 20  # with the child processes that prepare its requests
_PROBE_TIMEOUT_S = 120
_GCS_TIMEOUT_S = 10


async def find_nodes(known: Sequence[Node] = ()) -> list[Node]:
    """Return the live nodes, this one first. A node is measured when it is first seen, before it has any workers."""
    by_id = {node.id: node for node in known}
    here = ray.get_runtime_context().get_node_id()

    async def measure(entry: dict[str, Any]) -> Node | None:
        if entry["NodeID"] in by_id:
            return by_id[entry["NodeID"]]
        cpus, memory_bytes, gpus = (int(entry["Resources"].get(name, 0)) for name in ("CPU", "memory", "GPU"))
        node = Node(entry["NodeID"], entry["NodeManagerAddress"], cpus, memory_bytes, gpus)
        if not cpus:  # it gets no workers
            return node
        try:
            cores = min(cpus, await _probe(node, usable_cores))
            numa = worth_binding(await _probe(node, find_numa_nodes), cores)
            free_bytes = await _probe(node, usable_bytes)
        except (MoesaicError, TimeoutError) as error:
            if known:  # it is tried again later
                return None
            reason = (str(error).strip() or f"no answer in {_PROBE_TIMEOUT_S} s").splitlines()[-1]
            message = f"node {node.host} cannot run Moesaic, which every node with CPUs needs: {reason}"
            raise ConfigError(message) from None
        if node.id == here:
            free_bytes -= _ROUTER_BYTES
        return replace(node, cpus=cores, memory_bytes=min(memory_bytes, free_bytes), numa=numa)

    try:
        listed = await asyncio.to_thread(ray.nodes)
    except RayError as error:
        raise ray_failure(error) from None
    entries = [entry for entry in listed if entry["Alive"] and entry["Resources"]]
    found = await asyncio.gather(*map(measure, sorted(entries, key=lambda entry: entry["NodeID"] != here)))
    return [node for node in found if node]


async def _probe(node: Node, measure: Callable[[], Result]) -> Result:
    """Run `measure` as a Ray task, which has the CPU affinity and the cgroups that a worker there will have."""
    task: Any = ray.remote(measure)
    call: Awaitable[Result] = task.options(num_cpus=0, label_selector={"ray.io/node-id": node.id}).remote()
    return await asyncio.wait_for(result_of(f"node {node.host}", call), _PROBE_TIMEOUT_S)


def await_nodes(count: int) -> None:
    """Wait until that many nodes offer CPUs, and meanwhile ask Ray's autoscaler for them."""
    if len(_offers()) >= count:
        return
    deadline_s = time.monotonic() + _NODES_TIMEOUT_S
    shown = None
    standing = standing_request()
    try:
        while len(offers := _offers()) < count:
            found = len(offers)
            if time.monotonic() > deadline_s:
                raise ConfigError(
                    f"only {found} of {count} nodes have joined in {_NODES_TIMEOUT_S // 60} minutes: see `ray status`"
                    " and monitor.log in Ray's log folder"
                )
            _ask_for_more(standing, list(offers.values()), gpus=0, cpu_nodes=count - found)
            if found != shown:
                say(f"Waiting for nodes: {found} of {count} have joined.")
                shown = found
            time.sleep(1)
        # Only the request has kept Ray from removing the first nodes as idle. Probing them resets their idle time.
        asyncio.run(find_nodes())
    finally:
        _request(standing)


def standing_request() -> list[Bundle]:
    """Return what has been asked of Ray's autoscaler, which keeps only one request for all jobs."""
    from ray.autoscaler.v2.sdk import get_cluster_resource_state
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    if not is_autoscaler_v2():
        saved = internal_kv._internal_kv_get("autoscaler_resource_request")
        return [(resources, {}) for resources in json.loads(saved or "[]")]
    state: Any = get_cluster_resource_state(internal_kv.internal_kv_get_gcs_client())  # type: ignore[no-untyped-call]
    return _bundles(state.cluster_resource_constraints)


def _refused_request() -> list[Bundle]:
    """Return the request that the autoscaler could not meet in its last round, if any. Version 1 reports none."""
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.core.generated import autoscaler_pb2

    if not is_autoscaler_v2():
        return []
    messages: Any = autoscaler_pb2
    gcs: Any = internal_kv.internal_kv_get_gcs_client()  # type: ignore[no-untyped-call]
    reply = messages.GetClusterStatusReply.FromString(gcs.get_cluster_status(timeout_s=_GCS_TIMEOUT_S))
    return _bundles(reply.autoscaling_state.infeasible_cluster_resource_constraints)


def _bundles(constraints: Iterable[Any]) -> list[Bundle]:
    return [
        (dict(entry.request.resources_bundle), _selector(entry.request))
        for constraint in constraints
        for entry in constraint.resource_requests
        for _ in range(entry.count)
    ]


def _selector(request: Any) -> dict[str, str]:
    constraints = [own for selector in request.label_selectors[:1] for own in selector.label_constraints]
    return {
        own.label_key: f"{'!in' if own.operator == _NOT_IN else 'in'}({','.join(own.label_values)})"
        for own in constraints
    }


def ask_for_nodes(nodes: Sequence[Node], unmet: Sequence[Resources], standing: Sequence[Bundle]) -> None:
    """Replace the last request with `standing`, and room beyond `nodes` for the `unmet` workers.

    Call it every few seconds: each call takes account of the autoscaler's answer to an earlier one.
    """
    if not unmet:
        _request(standing)
        return
    offers = _offers()
    # A CPU worker uses all of a node's cores, so no two of one pool may count on the same node.
    cpu_nodes = max(Counter(need.role for need in unmet if not need.gpus).values(), default=0)
    full = [offers[node.id] for node in nodes if node.id in offers]
    _ask_for_more(standing, full, sum(need.gpus for need in unmet), cpu_nodes)


def _offers() -> dict[str, Shape]:
    """Return the CPUs and GPUs of each live node that offers CPUs, as Ray counts them, by its id."""
    list_nodes: Any = ray.nodes
    return {
        entry["NodeID"]: {name: int(count) for name, count in entry["Resources"].items() if name in ("CPU", "GPU")}
        for entry in list_nodes()
        if entry["Alive"] and "CPU" in entry["Resources"]
    }


def _ask_for_more(standing: Sequence[Bundle], full: Sequence[Shape], gpus: int, cpu_nodes: int) -> None:
    """Ask for that many GPUs and nodes beyond the `full` nodes, or for fewer if the autoscaler has just refused.

    The autoscaler does not know why a node is full, so the request covers those nodes whole. Its version 2 grants a
    request whole or not at all, and does not say how much it could grant. So a refused request is followed by the next
    smaller one, and a granted one by the whole again, until the cluster has all the nodes that it may have.
    """
    cores = min((shape["CPU"] for shape in full), default=1)
    base: list[Bundle] = [*standing, *((shape, {}) for shape in full)]
    requests = [[*base, *((shape, {}) for shape in more)] for more in _ever_smaller(gpus, cpu_nodes, cores)]
    tallies = [_tally(request) for request in requests]
    refused = _tally(_refused_request())
    following = tallies.index(refused) + 1 if refused in tallies else 0
    _request(requests[following % len(requests)])


def _ever_smaller(gpus: int, cpu_nodes: int, cores: int) -> list[list[Shape]]:
    """Return the requests to try in turn: all of it, and then GPUs and nodes separately, each halved down to one."""
    gpu = {"CPU": 1, "GPU": 1}
    node = {"CPU": cores}
    choices: list[list[Shape]] = [[gpu] * gpus + [node] * cpu_nodes]
    for shape, count in ((gpu, gpus), (node, cpu_nodes)):
        choices += [[shape] * (count >> halvings) for halvings in range(count.bit_length())]
    if cpu_nodes:
        choices.append([{"CPU": 1}])  # for new nodes that are smaller than the present ones
    return [choice for index, choice in enumerate(choices) if choice not in choices[:index]]


def _tally(bundles: Iterable[Bundle]) -> Mapping[frozenset[tuple[str, float]], int]:
    """Return a form in which requests can be compared, since Ray reorders their bundles."""
    return Counter(frozenset(shape.items()) for shape, _ in bundles)


def _request(bundles: Sequence[Bundle]) -> None:
    from ray.autoscaler.sdk import request_resources

    request_resources(bundles=[own for own, _ in bundles], bundle_label_selectors=[own for _, own in bundles] or None)
