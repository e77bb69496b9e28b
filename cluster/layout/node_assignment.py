"""Giving each worker a node, and dividing that node's memory among experts and KV caches."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import expert_budget
from moesaic.protos.errors import ConfigError

PROCESS_BYTES = {"cpu": 400 << 20, "cuda": 2 << 30}  # of host memory: Python, torch and a step's buffers


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    cpus: int
    memory_bytes: int
    gpus: int = 0


@dataclass(frozen=True)
class Resources:
    """What a worker takes of its node. Only the worker can tell whether it fits its GPU."""

    role: Role
    device: str
    tensor_bytes: int = 0  # on its device: dense weights and KV cache
    dram_bytes: int = 0  # for its experts
    per_node: int | None = None  # the most of its pool on one node

    @property
    def gpus(self) -> int:
        return int(self.device == "cuda")

    @property
    def memory_bytes(self) -> int:
        return PROCESS_BYTES[self.device] + (0 if self.gpus else self.tensor_bytes) + self.dram_bytes

    def may_join(self, residents: Iterable["Resources"]) -> bool:
        return self.per_node is None or sum(other.role == self.role for other in residents) < self.per_node


def fit_experts(
    needs: Mapping[str, Resources], nodes: Sequence[Node], hint: str
) -> tuple[dict[str, Resources], dict[str, Node]]:
    """As `assign`, but where a node's experts outgrow its memory, each worker's `dram_bytes` shrinks alike."""
    bare = {name: replace(need, dram_bytes=0) for name, need in needs.items()}
    try:
        homes = assign(needs, nodes, hint)
    except ConfigError:
        homes = assign(bare, nodes, hint)
    fitted = {}
    for name, need in needs.items():
        residents = [other for other in needs if homes[other] is homes[name]]
        free_bytes = homes[name].memory_bytes - sum(bare[other].memory_bytes for other in residents)
        all_bytes = sum(needs[other].dram_bytes for other in residents)
        budget_bytes = need.dram_bytes * expert_budget(all_bytes, free_bytes) // max(all_bytes, 1)
        fitted[name] = replace(need, dram_bytes=budget_bytes)
    return fitted, homes


def assign(needs: Mapping[str, Resources], nodes: Sequence[Node], hint: str) -> dict[str, Node]:
    """GPU workers first, then the largest, each on the node with the most cores to spare among those with room."""
    usable = [node for node in nodes if node.cpus]  # a node without CPUs, such as a head, is not meant for work
    if not usable:
        raise ConfigError(
            "no node of the Ray cluster offers any CPU: where a quota is below one core, `ray start` needs --num-cpus=1"
        )
    free, free_gpus = {node: node.memory_bytes for node in usable}, {node: node.gpus for node in usable}
    homes: dict[str, Node] = {}
    for name, need in sorted(needs.items(), key=lambda item: (item[1].gpus, item[1].memory_bytes), reverse=True):
        equipped = [node for node in usable if free_gpus[node] >= need.gpus]
        equipped = [node for node in equipped if need.may_join(needs[own] for own in homes if homes[own] is node)]
        if not equipped:
            raise ConfigError(
                f"not enough nodes: cpu_workers_per_node is {need.per_node}, and {name} finds all {len(usable)} taken;"
                " --min-nodes waits for more"
            )
        if not (roomy := [node for node in equipped if free[node] >= need.memory_bytes]):
            raise ConfigError(
                f"not enough memory: {name} needs {format_size(need.memory_bytes)}{hint}, and no node has more than"
                f" {format_size(max(free[node] for node in equipped))} left for it; all {len(needs)} workers need"
                f" {format_size(sum(other.memory_bytes for other in needs.values()))},"
                f" of {format_size(sum(node.memory_bytes for node in usable))}"
            )
        residents = Counter(homes.values())
        homes[name] = home = max(roomy, key=lambda node: (node.cpus / (residents[node] + 1), free[node]))
        free[home] -= need.memory_bytes
        free_gpus[home] -= need.gpus
    return homes


def spare_per_attention_worker(node: Node, homes: Mapping[str, Node], needs: Mapping[str, Resources]) -> int:
    """A node's memory that no worker's weights take, for each of its attention workers."""
    residents = [needs[name] for name, home in homes.items() if home is node]
    spare = node.memory_bytes - sum(need.memory_bytes for need in residents)
    return spare // sum(need.role == Role.ATTENTION for need in residents)
