"""The Ray cluster's nodes, and asking for more."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import ray
from ray.experimental import internal_kv

from moesaic.cluster.actors import outcome
from moesaic.cluster.housing import Need, Node
from moesaic.cluster.memory import usable_bytes
from moesaic.cluster.terminal import say
from moesaic.protos.errors import ConfigError, MoesaicError

Bundle: TypeAlias = tuple[dict[str, Any], dict[str, str]]  # resources, and the labels of a node for them

_NODES_TIMEOUT_S = 3600
_NOT_IN = 2  # of Ray's label operators
_ROUTER_BYTES = 300 << 20
_PROBE_TIMEOUT_S = 120


async def find_nodes(known: Sequence[Node] = ()) -> list[Node]:
    """This node first. A node's free memory is measured when it is first seen, before it has any of our workers."""
    by_id, here = {node.id: node for node in known}, ray.get_runtime_context().get_node_id()

    async def measure(entry: dict[str, Any]) -> Node | None:
        if entry["NodeID"] in by_id:
            return by_id[entry["NodeID"]]
        cpus, memory_bytes, gpus = (int(entry["Resources"].get(name, 0)) for name in ("CPU", "memory", "GPU"))
        node = Node(entry["NodeID"], entry["NodeManagerAddress"], cpus, memory_bytes, gpus)
        if node.id == here:
            return replace(node, memory_bytes=min(memory_bytes, usable_bytes() - _ROUTER_BYTES))
        if not cpus:  # it gets no workers
            return node
        probe: Any = ray.remote(usable_bytes)
        call = probe.options(num_cpus=0, label_selector={"ray.io/node-id": node.id}).remote()
        try:
            usable = await asyncio.wait_for(outcome(f"node {node.host}", call), _PROBE_TIMEOUT_S)
        except (MoesaicError, TimeoutError) as error:
            if known:  # it is tried again later
                return None
            reason = (str(error).strip() or f"no answer in {_PROBE_TIMEOUT_S} s").splitlines()[-1]
            raise ConfigError(
                f"node {node.host} cannot run Moesaic, which every node with CPUs needs: {reason}"
            ) from None
        return replace(node, memory_bytes=min(memory_bytes, usable))

    entries = [entry for entry in await asyncio.to_thread(ray.nodes) if entry["Alive"] and entry["Resources"]]
    found = await asyncio.gather(*map(measure, sorted(entries, key=lambda entry: entry["NodeID"] != here)))
    return [node for node in found if node]


def await_nodes(count: int) -> None:
    """Until that many offer CPUs."""
    list_nodes: Any = ray.nodes
    deadline_s, shown = time.monotonic() + _NODES_TIMEOUT_S, None
    while (found := sum(entry["Alive"] and "CPU" in entry["Resources"] for entry in list_nodes())) < count:
        if time.monotonic() > deadline_s:
            raise ConfigError(
                f"only {found} of {count} nodes have joined in {_NODES_TIMEOUT_S // 60} minutes: see `ray status` and"
                " monitor.log in Ray's log folder"
            )
        if found != shown:
            say(f"Waiting for nodes: {(shown := found)} of {count} have joined.")
        time.sleep(1)


def standing_request() -> list[Bundle]:
    """What another job has asked of Ray's autoscaler, which keeps only one request."""
    from ray.autoscaler.v2.sdk import get_cluster_resource_state
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    if not is_autoscaler_v2():
        saved = internal_kv._internal_kv_get("autoscaler_resource_request")
        return [(resources, {}) for resources in json.loads(saved or "[]")]
    state: Any = get_cluster_resource_state(internal_kv.internal_kv_get_gcs_client())  # type: ignore[no-untyped-call]
    return [
        (dict(entry.request.resources_bundle), _selector(entry.request))
        for constraint in state.cluster_resource_constraints
        for entry in constraint.resource_requests
        for _ in range(entry.count)
    ]


def _selector(request: Any) -> dict[str, str]:
    constraints = [own for selector in request.label_selectors[:1] for own in selector.label_constraints]
    return {own.label_key: f"{'!' * (own.operator == _NOT_IN)}in({','.join(own.label_values)})" for own in constraints}


def ask_for_nodes(nodes: Sequence[Node], unmet: Sequence[Need], standing: Sequence[Bundle]) -> None:
    """Replaces the last request. Ray's autoscaler knows nothing of why a node is full, so the request covers
    `nodes` whole, and then the workers that have none.
    """
    from ray.autoscaler.sdk import request_resources

    shapes = [{"CPU": node.cpus, "GPU": node.gpus} for node in nodes if node.cpus] if unmet else []
    # Nodes are taken to be alike. A CPU worker uses all of one's cores, so no two may count on the same.
    cores = min((node.cpus for node in nodes if node.cpus), default=1)
    shapes += [{"CPU": 1, "GPU": 1} for need in unmet if need.gpus]
    shapes += [{"CPU": cores}] * max(Counter(need.role for need in unmet if not need.gpus).values(), default=0)
    bundles = [*standing, *(({name: count for name, count in shape.items() if count}, {}) for shape in shapes)]
    request_resources(bundles=[own for own, _ in bundles], bundle_label_selectors=[own for _, own in bundles] or None)
