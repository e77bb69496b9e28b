"""Whether a scenario's workers fit its hardware, and which tiers their experts need."""

from dataclasses import dataclass, field, replace

from moesaic.cluster.config.schema import or_auto
from moesaic.cluster.layout.config_to_settings import footprint_settings
from moesaic.cluster.layout.memory_budgets import check_dense_budget
from moesaic.cluster.layout.pool_sizes import PoolSize
from moesaic.cluster.planning.estimates.kv_sizes import kv_budget, least_kv_budget, table_rows, used_kv_bytes
from moesaic.cluster.planning.estimates.scenario import Scenario
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.errors import ConfigError
from moesaic.workers import footprint
from moesaic.workers.footprint import Footprint, FootprintSettings


@dataclass(frozen=True)
class MemoryPlan:
    """The memory of one worker of each pool."""

    footprints: dict[PoolSize, Footprint]  # of the pools that have workers
    tiers: dict[str, int]  # the bytes of one worker's experts, by the first tier that holds them
    kv_budget_bytes: int | None  # None on a GPU, whose KV cache takes what is left
    dense_budget_bytes: int | None = None  # None if no dense layer streams
    streamed: dict[str, int] = field(default_factory=dict)  # the bytes of dense layers that each step loads, by tier
    table_tiers: dict[str, int] = field(default_factory=dict)  # as `tiers`, for memory tables


def plan_memory(scenario: Scenario) -> MemoryPlan:
    """Raises `ConfigError` with the reason if the scenario does not fit its hardware."""
    sizes = scenario.sizes
    stored_bytes = sizes.weights.all_bytes
    if stored_bytes > scenario.hardware.disk_bytes:
        raise ConfigError(
            f"every node needs the whole checkpoint of {format_size(stored_bytes)} on its disk of"
            f" {format_size(scenario.hardware.disk_bytes)}"
        )
    _check_spread(scenario)
    settings = {pool: _settings_without_experts(scenario, pool) for pool in scenario.pools if pool.workers}
    attention = settings[scenario.attention] = _with_dense_budget(scenario, settings)
    footprints = {pool: footprint.footprint(sizes.spec, own) for pool, own in settings.items()}
    holders = scenario.pools.with_experts
    share_bytes = scenario.share_bytes

    gpu_bytes = int(scenario.hardware.constants["gpu_memory"]) if scenario.gpus else 0
    for pool, memory in footprints.items():
        if memory.gpu:
            parts = dict(memory.gpu)
            if share_bytes and pool == holders:
                parts["one expert"] = footprint.min_expert_budget("hbm", sizes.weights)
            _check_fits(scenario, f"an {pool.role} worker", parts, "its GPU", gpu_bytes)
    on_gpu = footprints[holders].gpu
    hbm_bytes = _expert_budget(scenario, "hbm", gpu_bytes - sum(on_gpu.values())) if on_gpu and share_bytes else 0

    streamed = _streamed_tiers(scenario, footprints, sizes.weights.residency(attention.dense_bytes).streamed_bytes)
    footprints[scenario.attention] = _with_streamed(footprints[scenario.attention], streamed.get("dram", 0))
    below_hbm_bytes = share_bytes - hbm_bytes
    per_node = scenario.workers_per_node(holders)
    free_bytes = _free_on_node(scenario, footprints, holders, needs_dram=below_hbm_bytes > 0)
    dense_dram_bytes = streamed.get("dram", 0) if holders == scenario.attention else 0
    dram_bytes = _expert_budget(scenario, "dram", free_bytes // per_node, dense_dram_bytes) if below_hbm_bytes else 0
    with_experts = replace(settings[holders], share_bytes=share_bytes, hbm_bytes=hbm_bytes, dram_bytes=dram_bytes)
    footprints[holders] = _with_streamed(footprint.footprint(sizes.spec, with_experts), dense_dram_bytes)

    experts_bytes = scenario.experts_share_bytes
    tiers = _first_tiers(experts_bytes, hbm_bytes, dram_bytes)
    table_tiers = _table_tiers(scenario, hbm_bytes, dram_bytes)
    if holders == scenario.attention or not _has_own_nodes(scenario):
        spare_bytes = free_bytes - per_node * dram_bytes
    else:
        spare_bytes = _free_on_node(scenario, footprints, scenario.attention, needs_dram=False)
    kv_budget_bytes = kv_budget(scenario, settings[scenario.attention], spare_bytes)
    dense_bytes = attention.dense_bytes if streamed else None
    return MemoryPlan(footprints, tiers, kv_budget_bytes, dense_bytes, streamed, table_tiers)


def _table_tiers(scenario: Scenario, hbm_bytes: int, dram_bytes: int) -> dict[str, int]:
    experts_bytes = scenario.experts_share_bytes
    auto_hbm_bytes = max(hbm_bytes - experts_bytes, 0)  # the part that `_auto_hbm_bytes` has added for tables
    left_hbm_bytes, left_dram_bytes = footprint.table_budgets(
        experts_bytes,
        None if scenario.config.experts.hbm == "auto" else hbm_bytes,
        dram_bytes,
        auto_hbm_bytes,
        is_colocated=scenario.pools.with_experts == scenario.attention,
    )
    return _first_tiers(scenario.share_bytes - experts_bytes, left_hbm_bytes, left_dram_bytes or 0)


def _first_tiers(share_bytes: int, hbm_bytes: int, dram_bytes: int) -> dict[str, int]:
    """Divide a share by the first tier that holds each byte.

    DRAM may hold the same weights as HBM, so reads from the SSD stop only once DRAM holds the whole share.
    """
    below_hbm_bytes = max(share_bytes - hbm_bytes, 0)
    from_dram_bytes = below_hbm_bytes * min(dram_bytes, share_bytes) // max(share_bytes, 1)
    tiers = {"hbm": share_bytes - below_hbm_bytes, "dram": from_dram_bytes, "ssd": below_hbm_bytes - from_dram_bytes}
    return {name: size for name, size in tiers.items() if size}


def _with_dense_budget(scenario: Scenario, settings: dict[PoolSize, FootprintSettings]) -> FootprintSettings:
    """The attention workers' settings, with a size in place of "auto" if their dense weights do not fit."""
    attention = settings[scenario.attention]
    weights = attention.weights
    check_dense_budget(scenario.config, weights)
    if attention.dense_bytes is not None or not scenario.may_stream:
        return attention
    left_bytes = _left_beside_least_dense(scenario, settings)
    free_bytes = weights.least_dense_bytes + left_bytes
    if weights.dense_bytes <= free_bytes:
        return attention
    more_kv_bytes = 0
    if attention.device == "cuda" and scenario.config.attention.kv_cache == "auto":  # or the weights would take it all
        context_bytes = least_kv_budget(scenario, weights.dtype, 1, attention.max_model_len)
        more_kv_bytes = max(min(context_bytes - attention.kv_cache_bytes, left_bytes // 2), 0)
    dense_bytes = footprint.dense_budget(weights, free_bytes, more_kv_bytes)
    return replace(attention, dense_bytes=dense_bytes, kv_cache_bytes=attention.kv_cache_bytes + more_kv_bytes)


def _left_beside_least_dense(scenario: Scenario, settings: dict[PoolSize, FootprintSettings]) -> int:
    """What an attention worker's device has left once its dense weights and experts have their smallest budgets."""
    attention = settings[scenario.attention]
    weights = attention.weights
    least = replace(attention, dense_bytes=weights.least_dense_bytes)
    all_least = settings | {scenario.attention: least}
    footprints = {pool: footprint.footprint(scenario.sizes.spec, own) for pool, own in all_least.items()}
    has_experts = scenario.share_bytes and scenario.pools.with_experts == scenario.attention
    if attention.device == "cuda":
        left_bytes = int(scenario.hardware.constants["gpu_memory"]) - sum(footprints[scenario.attention].gpu.values())
    else:
        node_bytes = _free_on_node(scenario, footprints, scenario.attention, needs_dram=False)
        left_bytes = node_bytes // scenario.workers_per_node(scenario.attention)
    if has_experts:
        left_bytes -= footprint.min_expert_budget("hbm" if attention.device == "cuda" else "dram", weights)
    return left_bytes


def _streamed_tiers(scenario: Scenario, footprints: dict[PoolSize, Footprint], size_bytes: int) -> dict[str, int]:
    """The bytes of streamed layers in each tier. On a GPU they get host memory before any experts do."""
    pool = scenario.attention
    dram_bytes = 0
    if size_bytes and pool.device == "cuda":
        spare_bytes = _free_on_node(scenario, footprints, pool, needs_dram=False) // scenario.workers_per_node(pool)
        has_experts = scenario.share_bytes and scenario.pools.with_experts == pool
        shared_bytes = or_auto(scenario.config.experts.dram, None) if has_experts else None
        dram_bytes = min(footprint.dense_dram_budget(scenario.sizes.weights, shared_bytes, spare_bytes), size_bytes)
    return {name: size for name, size in (("dram", dram_bytes), ("ssd", size_bytes - dram_bytes)) if size}


def _with_streamed(memory: Footprint, dram_bytes: int) -> Footprint:
    return replace(memory, host=memory.host | {"streamed layers": dram_bytes}) if dram_bytes else memory


def _check_spread(scenario: Scenario) -> None:
    if scenario.experts.workers and scenario.link == "shm" and scenario.spans_nodes:
        raise ConfigError("exchange.link is shm, which needs each group on one node")
    limit = scenario.config.cpu_workers_per_node
    for pool in scenario.pools:
        if limit != "auto" and pool.device == "cpu" and scenario.workers_per_node(pool) > limit:
            raise ConfigError(f"a node would have more {pool.role} workers than the cpu_workers_per_node of {limit}")


def _settings_without_experts(scenario: Scenario, pool: PoolSize) -> FootprintSettings:
    config = scenario.config
    return replace(
        footprint_settings(config, scenario.sizes.spec, scenario.sizes.weights, scenario.pools, pool),
        max_running=table_rows(scenario),
        max_batch_tokens=scenario.batch_tokens,
        kv_cache_bytes=used_kv_bytes(scenario),
        running=scenario.sequences,
        step_tokens=min(scenario.batch_tokens, scenario.sequences * scenario.workload.prompt_tokens),
        process_bytes=int(scenario.hardware.constants[f"{pool.device}_process"]),
        uses_nccl=scenario.link == "nccl",
        uses_ipc=scenario.link == "ipc",
        fp8_rows=scenario.fp8_rows,
    )


def _expert_budget(scenario: Scenario, tier: str, free_bytes: int, dense_bytes: int = 0) -> int:
    """One worker's budget for experts and tables in a tier, of which streamed layers have taken `dense_bytes`."""
    share_bytes = scenario.share_bytes
    min_bytes = footprint.min_expert_budget(tier, scenario.sizes.weights)
    if tier == "hbm":
        auto_bytes = _auto_hbm_bytes(scenario, free_bytes)
    else:
        auto_bytes = footprint.dram_budget(share_bytes + dense_bytes, free_bytes + dense_bytes) - dense_bytes
    given = getattr(scenario.config.experts, tier)
    budget_bytes: int = min(max(auto_bytes, min_bytes) if given == "auto" else given - dense_bytes, share_bytes)
    if not min_bytes <= budget_bytes <= free_bytes:
        raise ConfigError(
            f"experts.{tier} is {format_size(budget_bytes)}, and must be between {format_size(min_bytes)} and the"
            f" {format_size(free_bytes)} that a worker has left"
        )
    return budget_bytes


def _auto_hbm_bytes(scenario: Scenario, free_bytes: int) -> int:
    """An expert worker that has experts keeps its tables out of HBM."""
    experts_bytes = scenario.experts_share_bytes
    budget_bytes = footprint.hbm_budget(experts_bytes, free_bytes)
    if experts_bytes and scenario.experts.workers:
        return budget_bytes
    tables_bytes = scenario.share_bytes - experts_bytes
    return budget_bytes + footprint.table_hbm_budget(
        tables_bytes, free_bytes - experts_bytes, not scenario.experts.workers
    )


def _has_own_nodes(scenario: Scenario) -> bool:
    """Whether each worker has a node to itself."""
    return scenario.is_on_cpus and not scenario.shares_cores


def _free_on_node(scenario: Scenario, footprints: dict[PoolSize, Footprint], of: PoolSize, needs_dram: bool) -> int:
    """The host memory that a pool's fullest node has left for experts. Raises `ConfigError` if that is too little."""
    parts = {"router and Ray": int(scenario.hardware.constants["head_memory"])}
    for pool in [of] if _has_own_nodes(scenario) else footprints:
        for name, size_bytes in footprints[pool].host.items():
            parts[name] = parts.get(name, 0) + size_bytes * scenario.workers_per_node(pool)
    free_bytes = scenario.hardware.host_memory_bytes - sum(parts.values())
    if needs_dram:
        workers = scenario.workers_per_node(scenario.pools.with_experts)
        parts["two experts each"] = workers * footprint.min_expert_budget("dram", scenario.sizes.weights)
    _check_fits(scenario, "a node", parts, "it", scenario.hardware.host_memory_bytes)
    return free_bytes


def _check_fits(scenario: Scenario, subject: str, parts: dict[str, int], place: str, available_bytes: int) -> None:
    if sum(parts.values()) > available_bytes:
        largest = sorted(parts, key=parts.__getitem__, reverse=True)[:3]
        on_disk = [
            name for name, is_so in (("experts", scenario.share_bytes), ("layers", scenario.may_stream)) if is_so
        ]
        condition = f"even with its {' and '.join(on_disk)} on SSD, " if on_disk else ""
        raise ConfigError(
            f"{condition}{subject} needs {format_size(sum(parts.values()))}"
            f" ({', '.join(f'{format_size(parts[name])} {name}' for name in largest)}), and {place} has"
            f" {format_size(available_bytes)}"
        )
