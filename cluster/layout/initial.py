"""Settling every "auto" of a config for one model on given nodes, and refusing what those can never hold."""

import math
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from moesaic.cluster.config.credentials import load_fallback, load_tenants, load_tls
from moesaic.cluster.config.schema import Auto, Config, or_auto
from moesaic.cluster.layout.node_assignment import (
    Node,
    Resources,
    assign,
    fit_experts,
    spare_per_attention_worker,
)
from moesaic.cluster.layout.pool_sizes import BATCH_TOKENS, size_pools
from moesaic.cluster.policies.expert_placement import even_loads, place_experts
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.contracts.request_defaults import ChatSettings, SamplingDefaults
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import (
    AttentionSettings,
    DeploymentSettings,
    RoceSettings,
    RouterSettings,
    WorkerSettings,
)
from moesaic.protos.errors import ConfigError
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.model import Model

_KV_SHARE = 0.25  # of the host memory that the weights leave, so that there is room for more workers
_ROOM_FOR = 3  # times as many attention workers as there are at first, with that share
_MIN_KV_BYTES = 1 << 20


@dataclass(frozen=True)
class WorkerLayout:
    need: Resources
    node: Node
    settings: WorkerSettings


@dataclass(frozen=True)
class Layout:
    workers: list[WorkerLayout]
    placement: Placement
    attention: AttentionSettings
    router: RouterSettings
    expert_bytes: list[int]  # of one expert in each layer

    def first(self, role: Role) -> WorkerLayout:
        return next(worker for worker in self.workers if worker.need.role == role)

    def bytes_of(self, keys: Iterable[tuple[int, int]]) -> int:
        return sum(self.expert_bytes[layer] for layer, _ in keys)


def lay_out(config: Config, model: Model, nodes: Sequence[Node]) -> Layout:
    spec = model.spec
    dtype = or_auto(config.dtype, "bfloat16" if model.weights.embedding.dtype == "BF16" else "float32")
    element_bytes = 2 if dtype == "bfloat16" else 4
    max_model_len = context_of(config, spec)

    attention, experts = size_pools(config, sum(node.gpus for node in nodes if node.cpus))
    attention_ids = [f"attention-{index}" for index in range(attention.workers)]
    expert_ids = [f"expert-{index}" for index in range(experts.workers)]
    loads = even_loads(spec.moe_layer_count, spec.experts)
    placement = place_experts(dict.fromkeys(expert_ids, ""), loads, config.experts.copies)  # for the shares' sizes

    sizes = [sum(layer.expert_format.part_bytes(element_bytes)) for layer in model.weights.moe_layers]
    shares = {name: sum(sizes[layer] for layer, _ in placement.held_by(name)) for name in expert_ids}
    shares = shares or dict.fromkeys(attention_ids, sum(sizes) * spec.experts)
    hbm_bytes = or_auto(config.experts.hbm, None)
    _check_budget("dram", config.experts.dram, 2 * max(sizes))
    _check_budget("hbm", config.experts.hbm, max(sizes))

    def need(name: str, role: Role, device: str, tensor_bytes: int) -> Resources:
        share = shares.get(name, 0)
        if device == "cuda" and hbm_bytes is not None and hbm_bytes >= share:
            share = 0
        per_node = or_auto(config.cpu_workers_per_node, None) if device == "cpu" else None
        return Resources(role, device, tensor_bytes, min(share, or_auto(config.experts.dram, share)), per_node)

    tensor_bytes = model.weights.dense_bytes(element_bytes) + or_auto(config.attention.kv_cache, 0)
    needs = {name: need(name, Role.ATTENTION, attention.device, tensor_bytes) for name in attention_ids}
    needs |= {name: need(name, Role.EXPERT, experts.device, 0) for name in expert_ids}
    given = {"attention.kv_cache": config.attention.kv_cache, "experts.dram": config.experts.dram}
    hint = "".join(f" ({key} is {format_size(size)})" for key, size in given.items() if size != "auto")
    if config.experts.dram == "auto":
        needs, homes = fit_experts(needs, nodes, hint)
    else:
        homes = assign(needs, nodes, hint)
    placement = place_experts({name: homes[name].id for name in expert_ids}, loads, config.experts.copies)

    block_bytes = spec.cache.block_elements * element_bytes
    sequence_blocks = spec.cache.sequence_blocks(max_model_len)
    auto_bytes = max(config.attention.max_running * sequence_blocks * block_bytes, _MIN_KV_BYTES)
    if attention.device == "cpu":
        spare_bytes = min(spare_per_attention_worker(homes[name], homes, needs) for name in attention_ids)
        bounds = config.autoscale.attention
        most_workers = max(bounds.max * config.autoscale.enabled, attention.workers) + bounds.standby
        share = _KV_SHARE * min(_ROOM_FOR * attention.workers / most_workers, 1)
        auto_bytes = min(auto_bytes, int(spare_bytes * share))
    kv_bytes = or_auto(config.attention.kv_cache, auto_bytes)
    if kv_bytes < block_bytes:
        raise ConfigError(
            f"attention.kv_cache is {format_size(kv_bytes)}, less than one block ({format_size(block_bytes)})"
        )
    if config.attention.kv_cache == "auto":
        needs |= {name: replace(needs[name], tensor_bytes=tensor_bytes + kv_bytes) for name in attention_ids}

    roce: dict[str, Any] = {name: or_auto(value, None) for name, value in config.exchange.roce}
    common = WorkerSettings(
        id="",
        host="",
        folder=model.folder,
        fingerprint=model.fingerprint,
        digests=model.digests,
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
        hbm_bytes=hbm_bytes,
    )

    def worker(name: str) -> WorkerLayout:
        need, node = needs[name], homes[name]
        threads = threads_for(config, need, node, sum(homes[n] is node and needs[n].role == need.role for n in needs))
        share = sum(sizes[layer] for layer, _ in placement.held_by(name)) or shares.get(name, 0)
        dram_bytes = or_auto(config.experts.dram, need.dram_bytes if 0 < need.dram_bytes < share else None)
        own = replace(common, id=name, number=int(name.partition("-")[2]), host=node.host, device=need.device)
        return WorkerLayout(need, node, replace(own, threads=threads, dram_bytes=dram_bytes))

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
            max_batch_tokens=or_auto(config.attention.max_batch_tokens, BATCH_TOKENS[attention.device]),
            max_running=config.attention.max_running,
            max_model_len=max_model_len,
            micro_batches=or_auto(config.exchange.micro_batches, None),
            shares_cores=crowded and on_cpus == workers,
            max_jobs=config.router.max_requests,
        ),
        router=RouterSettings(
            deployment=DeploymentSettings(
                name=or_auto(config.router.model_name, config.model),
                source=config.model,
                folder=model.folder,
                digests=model.small_digests,
                vocab_size=spec.vocab_size,
                max_model_len=max_model_len,
                prefix_cache=config.attention.prefix_cache,
                sampling=SamplingDefaults(
                    from_checkpoint=config.sampling.defaults == "checkpoint",
                    values={name: value for name, value in config.sampling if name != "defaults" and value is not None},
                ),
                chat=ChatSettings(
                    config.chat.special_tokens, config.chat.stop_strings, or_auto(config.chat.date, None)
                ),
            ),
            max_requests=config.router.max_requests,
            max_prompt_tokens=config.router.max_prompt_tokens,
            peer_timeout_s=config.peer_timeout_s,
            secret=common.secret,
            ageing_s=config.router.ageing_s,
            tenants=load_tenants(config.router.keys_file),
            tls=load_tls(config.router.tls),
            recovery_timeout_s=config.recovery_timeout_s,
            fallback=load_fallback(config.router.fallback),
            allowed_origins=config.router.allowed_origins,
            keep_alive_s=config.router.keep_alive_s,
        ),
        expert_bytes=sizes,
    )


def context_of(config: Config, spec: ModelSpec) -> int:
    if (tokens := or_auto(config.max_model_len, spec.max_positions)) > spec.max_positions:
        raise ConfigError(f"max_model_len is {tokens}, but the model's context is {spec.max_positions} tokens")
    return tokens


def threads_for(config: Config, need: Resources, node: Node, siblings: int) -> int:
    """Attention and expert workers take turns, so each pool may use all of a node's cores. Routing is uneven, so an
    expert worker gets twice its share, to use the cores that a neighbour leaves when it finishes first.
    """
    if need.gpus:
        return 1
    pool, factor = (config.experts, 2) if need.role == Role.EXPERT else (config.attention, 1)
    return or_auto(pool.threads, min(math.ceil(factor * node.cpus / siblings), node.cpus))


def _check_budget(tier: str, budget: int | Auto, least_bytes: int) -> None:
    """Roughly, before anything starts. A worker knows its kernels' sizes, and checks again."""
    if budget != "auto" and budget < least_bytes:
        raise ConfigError(
            f"experts.{tier} is {format_size(budget)}, and running one expert at a time takes"
            f" {format_size(least_bytes)}"
        )
