"""Settling every "auto" of a config for one model on given nodes, and refusing what those can never hold."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from moesaic.cluster.config import Auto, Config
from moesaic.cluster.placement import place_experts
from moesaic.cluster.sizes import format_size
from moesaic.protos.blocks import BLOCK_TOKENS, blocks_for
from moesaic.protos.errors import ConfigError
from moesaic.protos.placement import Placement
from moesaic.protos.settings import AttentionSettings, RouterSettings, WorkerSettings
from moesaic.workers.models.families import Model

Value = TypeVar("Value")
Role = Literal["attention", "expert"]

_PROCESS_BYTES = 400 << 20  # Python, torch and a step's buffers
_KV_SHARE = 0.25  # of the memory that the weights leave, so that there is room for more workers
_MIN_KV_BYTES = 1 << 20
_CPU_BATCH_TOKENS = 512


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    cpus: int
    memory_bytes: int


@dataclass(frozen=True)
class WorkerLayout:
    role: Role
    node: Node
    memory_bytes: int
    settings: WorkerSettings


@dataclass(frozen=True)
class Layout:
    workers: list[WorkerLayout]
    placement: Placement
    attention: AttentionSettings
    router: RouterSettings


def _or(value: Value | Auto, auto: Value) -> Value:
    return auto if value == "auto" else value


def lay_out(config: Config, model: Model, nodes: Sequence[Node]) -> Layout:
    spec = model.spec
    dtype = _or(config.dtype, "bfloat16" if model.weights.embedding.dtype == "BF16" else "float32")
    element_bytes = 2 if dtype == "bfloat16" else 4
    max_model_len = _or(config.max_model_len, spec.max_positions)
    if max_model_len > spec.max_positions:
        raise ConfigError(f"max_model_len is {max_model_len}, but the model's context is {spec.max_positions} tokens")

    attention_ids = [f"attention-{index}" for index in range(_or(config.attention.workers, 1))]
    expert_ids = [f"expert-{index}" for index in range(_or(config.experts.workers, 2))]
    placement = place_experts(expert_ids, spec.layers, spec.experts)

    expert_bytes = 3 * spec.width * spec.expert_width * element_bytes
    shares = Counter(holder for layer in placement.holders for holders in layer for holder in holders)
    colocated = 0 if expert_ids else spec.layers * spec.experts
    _check_dram(config, max(shares.values(), default=colocated) * expert_bytes)
    needs = {name: _PROCESS_BYTES + shares[name] * expert_bytes for name in expert_ids}
    dense_bytes = _PROCESS_BYTES + model.weights.dense_elements * element_bytes + colocated * expert_bytes
    needs |= dict.fromkeys(attention_ids, dense_bytes)

    homes = _assign(needs, nodes, "")
    block_bytes = 2 * spec.layers * spec.kv_heads * spec.head_dim * BLOCK_TOKENS * element_bytes
    most_usable_bytes = config.attention.max_running * blocks_for(max_model_len) * block_bytes
    spare_bytes = min(_spare_per_worker(homes[name], homes, needs, attention_ids) for name in attention_ids)
    kv_bytes = _or(config.attention.kv_cache, min(int(spare_bytes * _KV_SHARE), max(most_usable_bytes, _MIN_KV_BYTES)))
    if kv_bytes < block_bytes:
        raise ConfigError(
            f"attention.kv_cache is {format_size(kv_bytes)}, less than one block ({format_size(block_bytes)})"
        )
    needs |= dict.fromkeys(attention_ids, dense_bytes + kv_bytes)
    if config.attention.kv_cache != "auto":
        homes = _assign(needs, nodes, f" (attention.kv_cache is {format_size(kv_bytes)})")

    def worker(name: str, role: Role, pool: list[str], threads: int | Auto) -> WorkerLayout:
        # Attention and expert workers take turns, so each pool may use all of a node's cores. Routing is uneven, so
        # an expert worker gets twice its share, to use the cores that a neighbour leaves when it finishes first.
        node = homes[name]
        share = node.cpus / sum(homes[other] is node for other in pool) * (2 if role == "expert" else 1)
        settings = WorkerSettings(
            id=name,
            host=node.host,
            folder=model.folder,
            fingerprint=model.fingerprint,
            dtype=dtype,
            kernels=config.kernels,
            threads=_or(threads, min(math.ceil(share), node.cpus)),
            peer_timeout_s=config.peer_timeout_s,
        )
        return WorkerLayout(role, node, needs[name], settings)

    return Layout(
        workers=[worker(name, "attention", attention_ids, config.attention.threads) for name in attention_ids]
        + [worker(name, "expert", expert_ids, config.experts.threads) for name in expert_ids],
        placement=placement,
        attention=AttentionSettings(
            kv_cache_bytes=kv_bytes,
            prefix_cache=config.attention.prefix_cache,
            max_batch_tokens=_or(config.attention.max_batch_tokens, _CPU_BATCH_TOKENS),
            max_running=config.attention.max_running,
            max_model_len=max_model_len,
        ),
        router=RouterSettings(
            model=config.model,
            folder=model.folder,
            vocab_size=spec.vocab_size,
            max_model_len=max_model_len,
            max_requests=config.router.max_requests,
            peer_timeout_s=config.peer_timeout_s,
        ),
    )


def _check_dram(config: Config, share_bytes: int) -> None:
    if config.experts.dram != "auto" and config.experts.dram < share_bytes:
        raise ConfigError(
            f"experts.dram is {format_size(config.experts.dram)}, but a worker's experts take"
            f" {format_size(share_bytes)}: raise it, or add expert workers"
        )


def _assign(needs: dict[str, int], nodes: Sequence[Node], hint: str) -> dict[str, Node]:
    """Largest first, each on the node with the most cores to spare among those that have room for it."""
    usable = [node for node in nodes if node.cpus]  # a node without CPUs, such as a head, is not meant for work
    if not usable:
        raise ConfigError("no node of the Ray cluster offers any CPU")
    free = {node: node.memory_bytes for node in usable}
    homes: dict[str, Node] = {}
    for name in sorted(needs, key=needs.__getitem__, reverse=True):
        if not (roomy := [node for node in usable if free[node] >= needs[name]]):
            raise ConfigError(
                f"not enough memory: {name} needs {format_size(needs[name])}{hint}, and no node has more than"
                f" {format_size(max(free.values()))} left for it; all {len(needs)} workers need"
                f" {format_size(sum(needs.values()))}, of {format_size(sum(node.memory_bytes for node in usable))}"
            )
        residents = Counter(homes.values())
        homes[name] = max(roomy, key=lambda node: (node.cpus / (residents[node] + 1), free[node]))
        free[homes[name]] -= needs[name]
    return homes


def _spare_per_worker(node: Node, homes: dict[str, Node], needs: dict[str, int], attention_ids: list[str]) -> int:
    """A node's memory that no worker's weights take, for each of its attention workers."""
    spare = node.memory_bytes - sum(needs[name] for name, home in homes.items() if home is node)
    return spare // sum(homes[name] is node for name in attention_ids)
