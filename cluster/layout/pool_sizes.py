"""How many groups there are, how many workers each pool of a group has, and on which kind of device."""

from typing import NamedTuple

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.config.sections import Section
from moesaic.protos.contracts.roles import Role
from moesaic.protos.errors import ConfigError

_CPU_EXPERT_WORKERS = 2
_GPUS_PER_ATTENTION_WORKER = 4  # the other three are for the experts, which are most of the weights


class PoolSize(NamedTuple):
    """The number of workers in a pool, and their kind of device."""

    role: Role
    workers: int
    device: str

    @property
    def gpus(self) -> int:
        return self.workers if self.device == "cuda" else 0

    def numbers(self, group: int) -> range:
        """The numbers in the ids of one group's first workers. They count on from group to group."""
        return range(group * self.workers, (group + 1) * self.workers)

    def worker_ids(self, group: int) -> list[str]:
        return list(map(self.role.worker_id, self.numbers(group)))


class Pools(NamedTuple):
    """The sizes of one group's pools."""

    attention: PoolSize
    experts: PoolSize  # it has no workers if the experts are colocated

    @property
    def with_experts(self) -> PoolSize:
        """The pool whose workers hold the experts."""
        return self.experts if self.experts.workers else self.attention

    @property
    def are_on_gpus(self) -> bool:
        return self.attention.device == self.experts.device == "cuda"


def group_bounds(config: Config) -> tuple[int, int]:
    """The fewest and the most groups that the autoscaler may have."""
    bounds = config.autoscale.groups
    least = or_auto(bounds.min, config.groups)
    return least, or_auto(bounds.max, max(least, config.groups))


def count_groups(config: Config) -> int:
    """The number of groups that a cluster starts with."""
    if not config.autoscale.enabled:
        return config.groups
    least, most = group_bounds(config)
    if config.groups > most:
        raise ConfigError(f"groups is {config.groups}, which is above the autoscale.groups.max of {most}")
    if least > most:
        raise ConfigError(f"autoscale.groups.min is {least}, which is above its max of {most}")
    return max(config.groups, least)


def most_groups(config: Config) -> int:
    """The number of groups that the first workers leave room for."""
    return group_bounds(config)[1] if config.autoscale.enabled else config.groups


def with_sizes(config: Config, attention: int | str, experts: int | str, prefill: int | None = None) -> Config:
    pools: dict[str, tuple[Section, int | str]] = {
        "attention": (config.attention, attention),
        "experts": (config.experts, experts),
    }
    if prefill is not None and prefill != config.prefill.workers:
        pools["prefill"] = config.prefill, prefill
    return config.model_copy(
        update={key: own.model_copy(update={"workers": size}) for key, (own, size) in pools.items()}
    )


def prefill_pool(config: Config, attention_device: str) -> PoolSize:
    """One group's prefill pool. It must give the attention workers' bits, so it has their kind of device."""
    return _within_autoscale_bounds(PoolSize(Role.PREFILL, config.prefill.workers, attention_device), config)


def with_encoders(config: Config, workers: int | None) -> Config:
    """The config with this many encoder workers. None leaves the number as it is."""
    if workers is None:
        return config
    return config.model_copy(update={"encoder": config.encoder.model_copy(update={"workers": workers})})


def encoder_pool(config: Config) -> PoolSize:
    """One group's encoder pool, for a model that takes images."""
    return _within_autoscale_bounds(PoolSize(Role.ENCODER, or_auto(config.encoder.workers, 1), "cpu"), config)


def size_pools(config: Config, all_gpus: int) -> Pools:
    """One group's pools. Each GPU worker has a GPU to itself, and "auto" uses a group's whole share of the GPUs."""
    attention_device = or_auto(config.attention.device, "cuda" if all_gpus else "cpu")
    gpus = all_gpus // count_groups(config) - prefill_pool(config, attention_device).gpus
    # Expert workers that the user has asked for go on CPUs if the attention workers leave no GPU.
    lack_gpus = config.experts.workers not in ("auto", 0) and or_auto(config.attention.workers, 1) >= gpus
    expert_device = or_auto(config.experts.device, "cpu" if lack_gpus else attention_device)

    if attention_device == "cpu":
        auto_workers = 1
    elif expert_device == "cpu":
        auto_workers = gpus
    elif config.experts.workers == "auto":
        auto_workers = gpus // _GPUS_PER_ATTENTION_WORKER
    else:
        auto_workers = gpus - config.experts.workers
    attention = PoolSize(Role.ATTENTION, or_auto(config.attention.workers, max(auto_workers, 1)), attention_device)

    if expert_device == "cpu":
        auto_workers = _CPU_EXPERT_WORKERS
    else:  # experts on a GPU cannot be colocated with attention on a CPU
        auto_workers = max(gpus - attention.gpus, 1 if attention_device == "cpu" else 0)
    experts = PoolSize(Role.EXPERT, or_auto(config.experts.workers, auto_workers), expert_device)

    pools = Pools(_within_autoscale_bounds(attention, config), _within_autoscale_bounds(experts, config))
    _check(pools, config, all_gpus)
    return pools


def _within_autoscale_bounds(pool: PoolSize, config: Config) -> PoolSize:
    if not config.autoscale.enabled or not pool.workers:
        return pool
    key = pool.role.key
    bounds = getattr(config.autoscale, key)
    minimum = or_auto(bounds.min, 1)
    given = or_auto(getattr(config, key).workers, 1)
    if minimum > bounds.max:
        raise ConfigError(f"autoscale.{key}.min is {minimum}, which is above its max of {bounds.max}")
    if given > bounds.max:
        raise ConfigError(f"{key}.workers is {given}, which is above the autoscale.{key}.max of {bounds.max}")
    return pool._replace(workers=min(max(pool.workers, minimum), bounds.max))


def _check(pools: Pools, config: Config, gpus: int) -> None:
    attention, experts = pools
    if config.experts.copies > max(experts.workers, 1):
        raise ConfigError(
            f"experts.copies is {config.experts.copies}, but there are only {experts.workers} expert workers"
        )
    groups = count_groups(config)
    prefill_gpus = prefill_pool(config, attention.device).gpus
    if (attention.gpus + prefill_gpus + experts.gpus) * groups > gpus:
        prefill = f", {prefill_gpus} prefill" if prefill_gpus else ""
        in_groups = f" in each of {groups} groups" if groups > 1 else ""
        raise ConfigError(
            f"not enough GPUs: {attention.gpus} attention{prefill} and {experts.gpus} expert workers{in_groups} need"
            f" one each, and the Ray cluster has {gpus}"
        )
    if not experts.workers and experts.device != attention.device:
        raise ConfigError(
            f"experts.device is {experts.device}, but colocated experts are on the attention's {attention.device}"
        )
    devices = {attention.device, experts.device} if experts.workers else set()
    if config.exchange.link in ("nccl", "ipc") and "cpu" in devices:
        raise ConfigError(f"exchange.link is {config.exchange.link}, which needs both pools on GPUs")
    if config.exchange.link == "ipc" and config.exchange.format != "exact":
        raise ConfigError("exchange.link is ipc, which has only exchange.format=exact")
    if config.exchange.link in ("shm", "tcp") and "cuda" in devices:
        raise ConfigError(f"exchange.link is {config.exchange.link}, which needs both pools on CPUs")
