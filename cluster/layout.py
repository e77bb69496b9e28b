"""Settling every "auto" of a config for one model on given nodes, and refusing what those can never hold."""

import math
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from moesaic.cluster.config import Config, settle
from moesaic.cluster.credentials import load_tenants, load_tls
from moesaic.cluster.placement import place_experts
from moesaic.cluster.pools import size_pools
from moesaic.cluster.sizes import format_size
from moesaic.protos.blocks import BLOCK_TOKENS, blocks_for
from moesaic.protos.errors import ConfigError
from moesaic.protos.placement import Placement
from moesaic.protos.settings import AttentionSettings, RoceSettings, RouterSettings, WorkerSettings
from moesaic.workers.models.families import Model

Role = Literal["attention", "expert"]

_PROCESS_BYTES = {"cpu": 400 << 20, "cuda": 2 << 30}  # of host memory: Python, torch and a step's buffers
_BATCH_TOKENS = {"cpu": 512, "cuda": 4096}
_KV_SHARE = 0.25  # of the host memory that the weights leave, so that there is room for more workers
_MIN_KV_BYTES = 1 << 20


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    cpus: int
    memory_bytes: int
    gpus: int = 0


@dataclass(frozen=True)
class Need:
    """What a worker takes of its node. Only the worker can tell whether it fits its GPU."""

    role: Role
    device: str
    memory_bytes: int

    @property
    def gpus(self) -> int:
        return int(self.device == "cuda")


@dataclass(frozen=True)
class WorkerLayout:
    need: Need
    node: Node
    settings: WorkerSettings


@dataclass(frozen=True)
class Layout:
    workers: list[WorkerLayout]
    placement: Placement
    attention: AttentionSettings
    router: RouterSettings


def lay_out(config: Config, model: Model, nodes: Sequence[Node]) -> Layout:
    spec = model.spec
    dtype = settle(config.dtype, "bfloat16" if model.weights.embedding.dtype == "BF16" else "float32")
    element_bytes = 2 if dtype == "bfloat16" else 4
    max_model_len = settle(config.max_model_len, spec.max_positions)
    if max_model_len > spec.max_positions:
        raise ConfigError(f"max_model_len is {max_model_len}, but the model's context is {spec.max_positions} tokens")

    attention, experts = size_pools(config, sum(node.gpus for node in nodes if node.cpus))
    attention_ids = [f"attention-{index}" for index in range(attention.workers)]
    expert_ids = [f"expert-{index}" for index in range(experts.workers)]
    placement = place_experts(expert_ids, spec.layers, spec.experts)

    expert_bytes = 3 * spec.width * spec.expert_width * element_bytes
    shares = Counter(holder for layer in placement.holders for holders in layer for holder in holders)
    colocated = 0 if expert_ids else spec.layers * spec.experts
    _check_budget(config, experts.device, max(shares.values(), default=colocated) * expert_bytes)
    dense_bytes = model.weights.dense_elements * element_bytes + colocated * expert_bytes
    needs = dict.fromkeys(attention_ids, _need("attention", attention.device, dense_bytes))
    needs |= {name: _need("expert", experts.device, shares[name] * expert_bytes) for name in expert_ids}

    block_bytes = 2 * spec.layers * spec.kv_heads * spec.head_dim * BLOCK_TOKENS * element_bytes
    auto_bytes = max(config.attention.max_running * blocks_for(max_model_len) * block_bytes, _MIN_KV_BYTES)
    homes = _assign(needs, nodes, "")
    if attention.device == "cpu":
        spare_bytes = min(_spare_per_attention_worker(homes[name], homes, needs) for name in attention_ids)
        auto_bytes = min(auto_bytes, int(spare_bytes * _KV_SHARE))
    kv_bytes = settle(config.attention.kv_cache, auto_bytes)
    if kv_bytes < block_bytes:
        raise ConfigError(
            f"attention.kv_cache is {format_size(kv_bytes)}, less than one block ({format_size(block_bytes)})"
        )
    needs |= dict.fromkeys(attention_ids, _need("attention", attention.device, dense_bytes + kv_bytes))
    if config.attention.kv_cache != "auto":
        homes = _assign(needs, nodes, f" (attention.kv_cache is {format_size(kv_bytes)})")

    roce: dict[str, Any] = {name: settle(value, None) for name, value in config.exchange.roce}
    common = WorkerSettings(
        id="",
        host="",
        folder=model.folder,
        fingerprint=model.fingerprint,
        dtype=dtype,
        device="",
        kernels=config.kernels,
        threads=0,
        peer_timeout_s=config.peer_timeout_s,
        link=config.exchange.link,
        roce=RoceSettings(**roce),
        secret=secrets.token_hex(),
        link_format=config.exchange.format,
        merge_calls=config.experts.merge_calls,
    )

    def worker(name: str) -> WorkerLayout:
        need, node = needs[name], homes[name]
        threads = _threads(config, need, node, sum(homes[n] is node and needs[n].role == need.role for n in needs))
        return WorkerLayout(need, node, replace(common, id=name, host=node.host, device=need.device, threads=threads))

    workers = list(map(worker, needs))
    on_cpus = [worker for worker in workers if not worker.need.gpus]
    crowded = (
        len(set(homes.values())) == 1 and sum(worker.settings.threads for worker in on_cpus) > workers[0].node.cpus
    )
    return Layout(
        workers=workers,
        placement=placement,
        attention=AttentionSettings(
            kv_cache_bytes=kv_bytes,
            kv_cache_may_shrink=config.attention.kv_cache == "auto",
            cuda_graphs=config.attention.cuda_graphs,
            prefix_cache=config.attention.prefix_cache,
            max_batch_tokens=settle(config.attention.max_batch_tokens, _BATCH_TOKENS[attention.device]),
            max_running=config.attention.max_running,
            max_model_len=max_model_len,
            micro_batches=settle(config.exchange.micro_batches, None),
            shares_cores=crowded and on_cpus == workers,
        ),
        router=RouterSettings(
            model=settle(config.router.model_name, config.model),
            source=config.model,
            folder=model.folder,
            vocab_size=spec.vocab_size,
            max_model_len=max_model_len,
            max_requests=config.router.max_requests,
            peer_timeout_s=config.peer_timeout_s,
            secret=common.secret,
            ageing_s=config.router.ageing_s,
            tenants=load_tenants(config.router.keys_file),
            tls=load_tls(config.router.tls),
        ),
    )


def _need(role: Role, device: str, tensor_bytes: int) -> Need:
    return Need(role, device, _PROCESS_BYTES[device] + (tensor_bytes if device == "cpu" else 0))


def _threads(config: Config, need: Need, node: Node, siblings: int) -> int:
    """Attention and expert workers take turns, so each pool may use all of a node's cores. Routing is uneven, so an
    expert worker gets twice its share, to use the cores that a neighbour leaves when it finishes first.
    """
    if need.gpus:
        return 1
    pool, factor = (config.experts, 2) if need.role == "expert" else (config.attention, 1)
    return settle(pool.threads, min(math.ceil(factor * node.cpus / siblings), node.cpus))


def _check_budget(config: Config, device: str, share_bytes: int) -> None:
    key, budget = ("hbm", config.experts.hbm) if device == "cuda" else ("dram", config.experts.dram)
    if budget != "auto" and budget < share_bytes:
        raise ConfigError(
            f"experts.{key} is {format_size(budget)}, but a worker's experts take {format_size(share_bytes)}:"
            " raise it, or add expert workers"
        )


def _assign(needs: dict[str, Need], nodes: Sequence[Node], hint: str) -> dict[str, Node]:
    """GPU workers first, then the largest, each on the node with the most cores to spare among those with room."""
    usable = [node for node in nodes if node.cpus]  # a node without CPUs, such as a head, is not meant for work
    if not usable:
        raise ConfigError("no node of the Ray cluster offers any CPU")
    free, free_gpus = {node: node.memory_bytes for node in usable}, {node: node.gpus for node in usable}
    homes: dict[str, Node] = {}
    for name, need in sorted(needs.items(), key=lambda item: (item[1].gpus, item[1].memory_bytes), reverse=True):
        equipped = [node for node in usable if free_gpus[node] >= need.gpus]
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


def _spare_per_attention_worker(node: Node, homes: dict[str, Node], needs: dict[str, Need]) -> int:
    """A node's memory that no worker's weights take, for each of its attention workers."""
    residents = [needs[name] for name, home in homes.items() if home is node]
    spare = node.memory_bytes - sum(need.memory_bytes for need in residents)
    return spare // sum(need.role == "attention" for need in residents)
