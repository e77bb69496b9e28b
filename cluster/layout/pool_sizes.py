"""How many workers each pool has, and on which kind of device."""

from dataclasses import dataclass

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.protos.contracts.roles import Role
from moesaic.protos.errors import ConfigError

BATCH_TOKENS = {"cpu": 512, "cuda": 4096}  # in a step, by device
_CPU_EXPERT_WORKERS = 2
_GPUS_PER_ATTENTION_WORKER = 4  # the experts are most of the weights


@dataclass(frozen=True)
class Pool:
    workers: int
    device: str

    @property
    def gpus(self) -> int:
        return self.workers if self.device == "cuda" else 0


def size_pools(config: Config, gpus: int) -> tuple[Pool, Pool]:
    """The attention pool and the expert pool. A GPU worker has a GPU to itself, and "auto" leaves no GPU idle."""
    attention, experts = config.attention, config.experts
    device = or_auto(attention.device, "cuda" if gpus else "cpu")
    expert_device = experts.device
    if expert_device == "auto":
        none_left = experts.workers not in ("auto", 0) and or_auto(attention.workers, 1) >= gpus
        expert_device = "cpu" if none_left else device

    if device == "cpu":
        workers = 1
    elif expert_device == "cpu":
        workers = gpus
    else:
        workers = gpus // _GPUS_PER_ATTENTION_WORKER if experts.workers == "auto" else gpus - experts.workers
    first = Pool(or_auto(attention.workers, max(workers, 1)), device)
    expert_workers = _CPU_EXPERT_WORKERS if expert_device == "cpu" else max(gpus - first.gpus, int(device == "cpu"))
    second = Pool(or_auto(experts.workers, expert_workers), expert_device)

    if config.autoscale.enabled:
        first = _within(first, config, Role.ATTENTION)
        second = _within(second, config, "experts") if second.workers else second
    if experts.copies > max(second.workers, 1):
        raise ConfigError(
            f"experts.copies is {experts.copies}, which takes as many expert workers, not {second.workers}"
        )
    if first.gpus + second.gpus > gpus:
        raise ConfigError(
            f"not enough GPUs: {first.gpus} attention and {second.gpus} expert workers need one each, and the Ray"
            f" cluster has {gpus}"
        )
    if not second.workers and expert_device != device:
        raise ConfigError(f"experts.device is {expert_device}, but colocated experts are on the attention's {device}")
    if config.exchange.link == "nccl" and second.workers and "cpu" in (device, expert_device):
        raise ConfigError("exchange.link is nccl, which needs both pools on GPUs")
    if config.exchange.link == "shm" and second.workers and "cuda" in (device, expert_device):
        raise ConfigError("exchange.link is shm, which needs both pools on CPUs")
    return first, second


def _within(pool: Pool, config: Config, key: str) -> Pool:
    bounds = getattr(config.autoscale, key)
    least, given = or_auto(bounds.min, 1), or_auto(getattr(config, key).workers, 1)
    if least > bounds.max:
        raise ConfigError(f"autoscale.{key}.min is {least}, which is above its max of {bounds.max}")
    if given > bounds.max:
        raise ConfigError(f"{key}.workers is {given}, which is above the autoscale.{key}.max of {bounds.max}")
    return Pool(min(max(pool.workers, least), bounds.max), pool.device)
