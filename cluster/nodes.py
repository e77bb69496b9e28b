"""The Ray cluster's nodes, and asking for more."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray

from moesaic.cluster.actors import outcome
from moesaic.cluster.housing import Need, Node
from moesaic.cluster.memory import usable_bytes
from moesaic.protos.errors import MoesaicError

_ROUTER_BYTES = 300 << 20
_PROBE_TIMEOUT_S = 60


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
        probe: Any = ray.remote(usable_bytes)
        call = probe.options(num_cpus=0, label_selector={"ray.io/node-id": node.id}).remote()
        with contextlib.suppress(*((MoesaicError, TimeoutError) if known else ())):  # it is tried again later
            usable = await asyncio.wait_for(outcome(f"node {node.host}", call), _PROBE_TIMEOUT_S if known else None)
            return replace(node, memory_bytes=min(memory_bytes, usable))
        return None

    entries = [entry for entry in await asyncio.to_thread(ray.nodes) if entry["Alive"] and entry["Resources"]]
    found = await asyncio.gather(*map(measure, sorted(entries, key=lambda entry: entry["NodeID"] != here)))
    return [node for node in found if node]


def ask_for_nodes(nodes: Sequence[Node], unmet: Sequence[Need]) -> None:
    """Replaces the last request. Ray's autoscaler knows nothing of why a node is full, so the request covers the
    present nodes whole, and then the workers that have none.
    """
    from ray.autoscaler.sdk import request_resources

    bundles = [{"CPU": node.cpus, "GPU": node.gpus} for node in nodes if node.cpus] if unmet else []
    bundles += [{"CPU": 1, "GPU": need.gpus} for need in unmet]
    request_resources(bundles=[{name: count for name, count in bundle.items() if count} for bundle in bundles])
