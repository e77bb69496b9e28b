"""Whether a scenario's workers fit its hardware, and which tiers their experts need."""

from dataclasses import dataclass, replace

from moesaic.cluster.config.schema import or_auto
from moesaic.cluster.layout.config_to_settings import footprint_settings
from moesaic.cluster.layout.pool_sizes import PoolSize
from moesaic.cluster.planning.scenario import Scenario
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


def plan_memory(scenario: Scenario) -> MemoryPlan:
    """Raises `ConfigError` with the reason if the scenario does not fit its hardware."""
    sizes = scenario.sizes
    stored_bytes = sizes.weights.dense_bytes + sizes.weights.all_experts_bytes
    if stored_bytes > scenario.hardware.disk_bytes:
        raise ConfigError(
            f"every node needs the whole checkpoint of {format_size(stored_bytes)} on its disk of"
            f" {format_size(scenario.hardware.disk_bytes)}"
        )
    _check_spread(scenario)
    settings = {pool: _settings_without_experts(scenario, pool) for pool in scenario.pools if pool.workers}
    footprints = {pool: footprint.footprint(sizes.spec, own) for pool, own in settings.items()}
    holders = scenario.pools.with_experts
    share_bytes = scenario.share_bytes

    gpu_bytes = int(scenario.hardware.constants["gpu_memory"]) if scenario.gpus else 0
    for pool, memory in footprints.items():
        if memory.gpu:
            least = {"one expert": footprint.min_expert_budget("hbm", sizes.weights)} if pool == holders else {}
            _check_fits(f"an {pool.role} worker", memory.gpu | least, "its GPU", gpu_bytes)
    on_gpu = footprints[holders].gpu
    hbm_bytes = _expert_budget(scenario, "hbm", gpu_bytes - sum(on_gpu.values())) if on_gpu else 0

    below_hbm_bytes = share_bytes - hbm_bytes
    per_node = scenario.workers_per_node(holders)
    free_bytes = _free_on_node(scenario, footprints, holders, needs_dram=below_hbm_bytes > 0)
    dram_bytes = _expert_budget(scenario, "dram", free_bytes // per_node) if below_hbm_bytes else 0
    with_experts = replace(settings[holders], share_bytes=share_bytes, hbm_bytes=hbm_bytes, dram_bytes=dram_bytes)
    footprints[holders] = footprint.footprint(sizes.spec, with_experts)

    # DRAM may hold the same experts as HBM, so reads from the SSD stop only once DRAM holds the whole share.
    from_dram_bytes = below_hbm_bytes * dram_bytes // share_bytes
    tiers = {"hbm": hbm_bytes, "dram": from_dram_bytes, "ssd": below_hbm_bytes - from_dram_bytes}
    if holders == scenario.attention or not _has_own_nodes(scenario):
        spare_bytes = free_bytes - per_node * dram_bytes
    else:
        spare_bytes = _free_on_node(scenario, footprints, scenario.attention, needs_dram=False)
    kv_budget_bytes = _kv_budget(scenario, settings[scenario.attention], spare_bytes)
    return MemoryPlan(footprints, {name: size for name, size in tiers.items() if size}, kv_budget_bytes)


def _check_spread(scenario: Scenario) -> None:
    if scenario.experts.workers and scenario.link == "shm" and scenario.spans_nodes:
        raise ConfigError("exchange.link is shm, which needs each group on one node")
    limit = scenario.config.cpu_workers_per_node
    for pool in scenario.pools:
        if limit != "auto" and pool.device == "cpu" and scenario.workers_per_node(pool) > limit:
            raise ConfigError(f"a node would have more {pool.role} workers than the cpu_workers_per_node of {limit}")


def _settings_without_experts(scenario: Scenario, pool: PoolSize) -> FootprintSettings:
    config = scenario.config
    rows = footprint.table_rows(config.attention.max_running, config.router.max_requests, scenario.batch_tokens)
    return replace(
        footprint_settings(config, scenario.sizes.spec, scenario.sizes.weights, scenario.pools, pool),
        max_running=max(rows, scenario.sequences),
        max_batch_tokens=scenario.batch_tokens,
        kv_cache_bytes=_kv_cache_bytes(scenario),
        running=scenario.sequences,
        step_tokens=min(scenario.batch_tokens, scenario.sequences * scenario.workload.prompt_tokens),
        process_bytes=int(scenario.hardware.constants[f"{pool.device}_process"]),
        uses_nccl=scenario.link == "nccl",
        uses_ipc=scenario.link == "ipc",
        fp8_rows=scenario.fp8_rows,
    )


def _kv_cache_bytes(scenario: Scenario) -> int:
    """The memory that an attention worker's KV cache takes under the workload."""
    sizes = scenario.sizes
    tokens = scenario.workload.prompt_tokens + scenario.workload.output_tokens
    used_bytes = scenario.sequences * footprint.sequence_kv_bytes(sizes.spec, sizes.cache_dtype, tokens)
    budget_bytes = or_auto(scenario.config.attention.kv_cache, used_bytes)
    if used_bytes > budget_bytes:
        raise ConfigError(
            f"{scenario.sequences} requests on one attention worker need {format_size(used_bytes)} of KV cache, and"
            f" attention.kv_cache is {format_size(budget_bytes)}"
        )
    return budget_bytes if scenario.attention.device == "cuda" else used_bytes  # a CPU takes pages as they are used


def _kv_budget(scenario: Scenario, attention: FootprintSettings, node_free_bytes: int) -> int | None:
    """Enough for the workload, and if there is memory to spare, for one request that fills the context."""
    if attention.device == "cuda":
        return None
    allowed_bytes = footprint.cpu_kv_budget(node_free_bytes // scenario.workers_per_node(scenario.attention))
    longest_bytes = footprint.sequence_kv_bytes(scenario.sizes.spec, attention.weights.dtype, attention.max_model_len)
    return max(attention.kv_cache_bytes, min(allowed_bytes, longest_bytes))


def _expert_budget(scenario: Scenario, tier: str, free_bytes: int) -> int:
    share_bytes = scenario.share_bytes
    min_bytes = footprint.min_expert_budget(tier, scenario.sizes.weights)
    auto_bytes = (footprint.hbm_budget if tier == "hbm" else footprint.dram_budget)(share_bytes, free_bytes)
    budget_bytes: int = min(or_auto(getattr(scenario.config.experts, tier), max(auto_bytes, min_bytes)), share_bytes)
    if not min_bytes <= budget_bytes <= free_bytes:
        raise ConfigError(
            f"experts.{tier} is {format_size(budget_bytes)}, and must be between {format_size(min_bytes)} and the"
            f" {format_size(free_bytes)} that a worker has left"
        )
    return budget_bytes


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
    _check_fits("a node", parts, "it", scenario.hardware.host_memory_bytes)
    return free_bytes


def _check_fits(subject: str, parts: dict[str, int], place: str, available_bytes: int) -> None:
    if sum(parts.values()) > available_bytes:
        largest = sorted(parts, key=parts.__getitem__, reverse=True)[:3]
        raise ConfigError(
            f"even with its experts on SSD, {subject} needs {format_size(sum(parts.values()))}"
            f" ({', '.join(f'{format_size(parts[name])} {name}' for name in largest)}), and {place} has"
            f" {format_size(available_bytes)}"
        )
