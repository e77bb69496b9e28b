"""Each worker's memory, and which tiers its experts need."""

from dataclasses import dataclass, field

from moesaic.cluster.config.schema import or_auto
from moesaic.cluster.layout.node_assignment import PROCESS_BYTES
from moesaic.cluster.planning.scenario import Scenario
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.contracts.settings import expert_budget, hbm_budget
from moesaic.protos.errors import ConfigError

_SLOT_ROWS = 1 + 1 / 2 + 1 / 3 + 1 / 4  # steps' worth of rows, in the buffers of four micro-batches
_WIDE_BUFFERS = 6  # float32 tensors of a step's rows that are alive at once
# Assumed. The reserve is for the CUDA context, graphs and fragmentation.
_NCCL_LINK_BYTES, _GPU_RESERVE_BYTES = 400 << 20, 5 << 29
HEAD_BYTES = 600 << 20  # the router with its child processes, the controller and Ray


@dataclass
class WorkerMemory:
    """Parts by name, in bytes."""

    host: dict[str, int] = field(default_factory=dict)
    gpu: dict[str, int] = field(default_factory=dict)

    def on(self, device: str) -> dict[str, int]:
        return self.gpu if device == "cuda" else self.host


@dataclass(frozen=True)
class Fit:
    attention: WorkerMemory
    expert: WorkerMemory | None
    tiers: dict[str, int]  # one worker's experts, by the first tier that holds them
    kv_budget_bytes: int | None  # for a CPU; a GPU's cache takes what is left


def fit(setup: Scenario) -> Fit:
    """Raises `ConfigError` with the reason if it does not."""
    hardware, shape = setup.hardware, setup.shape
    if (stored_bytes := shape.dense_bytes + shape.all_experts_bytes) > hardware.disk_bytes:
        raise ConfigError(
            f"every node needs the whole checkpoint of {format_size(stored_bytes)} on its disk of"
            f" {format_size(hardware.disk_bytes)}"
        )
    attention, expert = _attention_memory(setup), _expert_memory(setup) if setup.experts.workers else None
    holder, tiers, left_bytes = expert or attention, {}, setup.share_bytes
    for role, memory in (("an attention", attention), ("an expert", expert)):
        if memory and memory.gpu:
            least = {"one expert": shape.expert_bytes} if memory is holder else {}
            _check(f"{role} worker", memory.gpu | least, hardware.device("cuda").memory_bytes, "its GPU")
    if holder.gpu:
        free_bytes = hardware.device("cuda").memory_bytes - sum(holder.gpu.values())
        tiers["hbm"] = holder.gpu["experts"] = _budget(setup, "hbm", left_bytes, free_bytes)
        left_bytes -= tiers["hbm"]

    node = _node_memory(setup, attention, expert)
    least = {"two experts each": 2 * shape.expert_bytes * setup.on_a_node(setup.holders)} if left_bytes else {}
    _check("a node", node | least, hardware.host.memory_bytes, "it")
    free_bytes = hardware.host.memory_bytes - sum(node.values())
    if left_bytes:
        # Below HBM, DRAM must hold the whole share before nothing is read from disk.
        dram_bytes = _budget(setup, "dram", setup.share_bytes, free_bytes // setup.on_a_node(setup.holders))
        holder.host["experts"], free_bytes = dram_bytes, free_bytes - dram_bytes * setup.on_a_node(setup.holders)
        tiers["dram"] = left_bytes * dram_bytes // setup.share_bytes
        tiers["ssd"] = left_bytes - tiers["dram"]

    kv_budget_bytes = None
    if setup.attention.device == "cpu":
        spare_bytes = free_bytes // (4 * setup.on_a_node(setup.attention))
        longest_bytes = _kv_bytes(setup, or_auto(setup.config.max_model_len, shape.spec.max_positions))
        kv_budget_bytes = max(attention.host["KV cache"], min(spare_bytes, longest_bytes))
    return Fit(attention, expert, {name: size for name, size in tiers.items() if size}, kv_budget_bytes)


def link_buffer_bytes(setup: Scenario, peers: int) -> int:
    """Of one pool of buffers, as `exchange.payloads.BufferPool` lays it out."""
    top_k, row_bytes = setup.shape.spec.top_k, setup.shape.row_bytes
    return int(_SLOT_ROWS * setup.batch_tokens * (peers * (row_bytes + 4 * top_k) + top_k * row_bytes))


def _kv_bytes(setup: Scenario, tokens: int) -> int:
    cache = setup.shape.spec.cache
    return cache.sequence_blocks(tokens) * cache.block_elements * setup.shape.element_bytes


def _bare(setup: Scenario, device: str) -> WorkerMemory:
    if device == "cuda":
        return WorkerMemory({"process": PROCESS_BYTES["cuda"]}, {"reserve": _GPU_RESERVE_BYTES})
    return WorkerMemory({"process": setup.hardware.process_bytes})


def _nccl_bytes(setup: Scenario, peers: int) -> int:
    return peers * _NCCL_LINK_BYTES * (setup.attention.device == setup.experts.device == "cuda")


def _pass_bytes(setup: Scenario, rows: int) -> int:
    """The rows of a pass over the experts: gathered, inside the experts, and as outputs."""
    spec = setup.shape.spec
    return rows * spec.top_k * (2 * spec.width + spec.expert_width) * setup.shape.element_bytes


def _attention_memory(setup: Scenario) -> WorkerMemory:
    shape, spec, workload = setup.shape, setup.shape.spec, setup.workload
    memory, rows = (
        _bare(setup, setup.attention.device),
        min(setup.batch_tokens, setup.sequences * workload.prompt_tokens),
    )
    kv_bytes = setup.sequences * _kv_bytes(setup, workload.prompt_tokens + workload.output_tokens)
    if kv_bytes > (budget_bytes := or_auto(setup.config.attention.kv_cache, kv_bytes)):
        raise ConfigError(
            f"{setup.sequences} requests on one attention worker need {format_size(kv_bytes)} of KV cache, and"
            f" attention.kv_cache is {format_size(budget_bytes)}"
        )
    if setup.attention.device == "cuda":  # a CPU takes its pages only as they are used
        kv_bytes = budget_bytes
    rotations_bytes = 4 * spec.layers[0].mixer.rope.dim * or_auto(setup.config.max_model_len, spec.max_positions)
    buffer_bytes = rotations_bytes + 4 * (_WIDE_BUFFERS * rows * spec.width + setup.sequences * spec.vocab_size)
    parts = memory.on(setup.attention.device)
    parts |= {"dense weights": shape.dense_bytes, "KV cache": kv_bytes, "buffers": buffer_bytes}
    if peers := setup.experts.workers:
        parts["links"] = link_buffer_bytes(setup, peers) + _nccl_bytes(setup, peers)
    else:
        parts["buffers"] += _pass_bytes(setup, rows)
    return memory


def _expert_memory(setup: Scenario) -> WorkerMemory:
    memory, peers = _bare(setup, setup.experts.device), setup.attention.workers
    parts = memory.on(setup.experts.device)
    parts["buffers"] = _pass_bytes(setup, peers * setup.batch_tokens) // setup.experts.workers
    parts["links"] = peers * link_buffer_bytes(setup, 1) + _nccl_bytes(setup, peers)
    return memory


def _node_memory(setup: Scenario, attention: WorkerMemory, expert: WorkerMemory | None) -> dict[str, int]:
    """Without experts. CPU workers that have a node each are judged by the larger kind."""
    pools = [(setup.attention, attention), *([(setup.experts, expert)] if expert else [])]
    loads = [{name: size * setup.on_a_node(pool) for name, size in own.host.items()} for pool, own in pools]
    if setup.attention.device == setup.experts.device == "cpu" and not setup.shares_cores:
        loads = [max(loads, key=lambda parts: sum(parts.values()))]
    names = dict.fromkeys(name for parts in loads for name in parts)
    return {name: sum(parts.get(name, 0) for parts in loads) for name in names} | {"router and Ray": HEAD_BYTES}


def _budget(setup: Scenario, tier: str, all_bytes: int, free_bytes: int) -> int:
    given = getattr(setup.config.experts, tier)
    least_bytes = setup.shape.expert_bytes * (2 if tier == "dram" else 1)
    auto_budget = hbm_budget if tier == "hbm" else expert_budget
    budget_bytes: int = min(or_auto(given, max(auto_budget(all_bytes, free_bytes), least_bytes)), all_bytes)
    if not least_bytes <= budget_bytes <= free_bytes:
        raise ConfigError(
            f"experts.{tier} is {format_size(budget_bytes)}, and must be between {format_size(least_bytes)} and the"
            f" {format_size(free_bytes)} that a worker has left"
        )
    return budget_bytes


def _check(who: str, parts: dict[str, int], has_bytes: int, where: str) -> None:
    if sum(parts.values()) > has_bytes:
        largest = sorted(parts, key=parts.__getitem__, reverse=True)[:3]
        raise ConfigError(
            f"even with its experts on SSD, {who} needs {format_size(sum(parts.values()))}"
            f" ({', '.join(f'{format_size(parts[name])} {name}' for name in largest)}), and {where} has"
            f" {format_size(has_bytes)}"
        )
