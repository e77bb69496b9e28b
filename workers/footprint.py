"""The memory that a worker needs, part by part, and the rules that choose a budget when the config says "auto".

The planner, the layout and the workers all take their figures from here. It does not import torch.
"""

from dataclasses import dataclass

from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import ELEMENT_BYTES, AttentionSettings
from moesaic.protos.errors import ConfigError
from moesaic.workers.exchange.payloads import Payloads
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.weight_sizes import WeightSizes

PROCESS_BYTES = {"cpu": 300 << 20, "cuda": 2 << 30}  # the host memory of Python and torch, before any tensor
_CUDA_CONTEXT_BYTES = 512 << 20
_GPU_HEADROOM_BYTES = 2 << 30  # for CUDA graphs and for fragmentation
_NCCL_LINK_BYTES = 400 << 20  # assumed, for each communicator
# What is set aside for buffers before their real use is known. A CPU's buffers take memory only as they are touched,
# and most steps touch a small part of them, so reserving their full size would refuse clusters that run well.
_BUFFER_ALLOWANCE_BYTES = {"cpu": 100 << 20, "cuda": 1 << 30}
_LIVE_ROW_TENSORS = 6  # float32 tensors of a step's rows that exist at the same time

_DRAM_FIT_FRACTION = 0.9  # of the free memory: experts up to this size are all held
_DRAM_TIER_FRACTION = 0.75  # of the free memory: what larger experts get
_HBM_TIER_FRACTION = 0.9  # of a GPU's free memory, for experts that must leave room for something of unknown size
_WORTH_A_RESIZE = 1.05  # times the size of a GPU's tier, since its free memory varies a little all the time
_CPU_KV_FRACTION = 0.25  # of the host memory that the weights leave, so that there is room for more workers
_POOL_GROWTH = 3  # that fraction leaves room for this many times the first number of attention workers
_MIN_KV_BYTES = 1 << 20
_MIN_GPU_KV_BYTES = 2 << 30  # what colocated experts leave for a KV cache whose size the user has not given


@dataclass(frozen=True)
class FootprintSettings:
    """Everything that decides a worker's memory, apart from the model's spec."""

    role: Role
    device: str
    weights: WeightSizes
    max_model_len: int
    max_running: int
    max_batch_tokens: int
    pool_workers: int = 1  # in the worker's own pool
    peers: int = 0  # the workers that it has a link to
    link_format: str = "exact"
    uses_nccl: bool = False
    kv_cache_bytes: int = 0
    share_bytes: int = 0  # the size of the experts that it serves
    hbm_bytes: int = 0  # its budget for them on a GPU, or 0 while that is not known
    dram_bytes: int | None = None  # its budget for them in host memory; None holds them all
    # The planner knows these three. Otherwise the worker is taken to reach its limits, in a typical process.
    running: int | None = None  # sequences
    step_tokens: int | None = None
    process_bytes: int | None = None


@dataclass(frozen=True)
class Footprint:
    """A worker's memory in bytes. A part is on the worker's device unless its name or comment says otherwise."""

    device: str
    process: int  # on the host
    gpu_reserve: int
    dense_weights: int
    kv_cache: int
    tables: int  # rotations, block tables and penalties, which last from step to step
    step_buffers: int
    link_buffers: int
    hbm_experts: int
    dram_experts: int

    @property
    def host(self) -> dict[str, int]:
        """The parts in host memory, under the names that `moesaic plan` shows."""
        tensors = self._tensors if self.device == "cpu" else {}
        return _without_zeros({"process": self.process, **tensors, "experts": self.dram_experts})

    @property
    def gpu(self) -> dict[str, int]:
        """The parts in GPU memory, under the names that `moesaic plan` shows."""
        if self.device == "cpu":
            return {}
        return _without_zeros({"reserve": self.gpu_reserve, **self._tensors, "experts": self.hbm_experts})

    @property
    def reserved_bytes(self) -> int:
        """The host memory that a node sets aside for the worker, without `dram_experts`."""
        if self.device == "cuda":
            return self.process
        return self.process + self.dense_weights + self.kv_cache + _BUFFER_ALLOWANCE_BYTES["cpu"]

    @property
    def _tensors(self) -> dict[str, int]:
        return {
            "dense weights": self.dense_weights,
            "KV cache": self.kv_cache,
            "buffers": self.tables + self.step_buffers,
            "links": self.link_buffers,
        }


def footprint(spec: ModelSpec, settings: FootprintSettings) -> Footprint:
    """The memory of one worker."""
    on_gpu = settings.device == "cuda"
    hbm_experts = min(settings.share_bytes, settings.hbm_bytes) if on_gpu else 0
    # Any expert may be evicted from HBM, so DRAM has use for the whole share unless HBM holds it all.
    dram_experts = settings.share_bytes if hbm_experts < settings.share_bytes else 0
    if settings.dram_bytes is not None:
        dram_experts = min(dram_experts, settings.dram_bytes)

    payloads = Payloads(spec.width, spec.top_k, settings.weights.dtype, settings.link_format)
    if settings.role == Role.ATTENTION:
        dense_weights = settings.weights.dense_bytes
        kv_cache = settings.kv_cache_bytes
        tables = _table_bytes(spec, settings)
        step_buffers = _attention_step_bytes(spec, settings)
        link_buffers = payloads.pool_bytes(settings.peers, settings.max_batch_tokens) if settings.peers else 0
    else:
        dense_weights = kv_cache = tables = 0
        all_rows = settings.peers * settings.max_batch_tokens
        step_buffers = _expert_pass_bytes(spec, settings, all_rows) // settings.pool_workers
        link_buffers = settings.peers * payloads.pool_bytes(1, settings.max_batch_tokens)
    if settings.uses_nccl:
        link_buffers += settings.peers * _NCCL_LINK_BYTES

    return Footprint(
        device=settings.device,
        process=settings.process_bytes or PROCESS_BYTES[settings.device],
        gpu_reserve=_CUDA_CONTEXT_BYTES + _GPU_HEADROOM_BYTES if on_gpu else 0,
        dense_weights=dense_weights,
        kv_cache=kv_cache,
        tables=tables,
        step_buffers=step_buffers,
        link_buffers=link_buffers,
        hbm_experts=hbm_experts,
        dram_experts=dram_experts,
    )


def kv_block_bytes(spec: ModelSpec, dtype: str) -> int:
    return spec.cache.block_elements * ELEMENT_BYTES[dtype]


def sequence_kv_bytes(spec: ModelSpec, dtype: str, tokens: int) -> int:
    """The KV cache that one sequence of this length needs."""
    return spec.cache.sequence_blocks(tokens) * kv_block_bytes(spec, dtype)


def largest_kv_budget(spec: ModelSpec, settings: FootprintSettings) -> int:
    """The most that "auto" gives a KV cache: enough for every running sequence to fill the context."""
    sequence_bytes = sequence_kv_bytes(spec, settings.weights.dtype, settings.max_model_len)
    return max(settings.max_running * sequence_bytes, _MIN_KV_BYTES)


def cpu_kv_budget(spare_bytes: int, workers: int = 1, max_workers: int = 1) -> int:
    """The part of a CPU worker's spare memory that "auto" allows its KV cache, in a pool that may grow."""
    fraction = _CPU_KV_FRACTION * min(_POOL_GROWTH * workers / max_workers, 1)
    return int(spare_bytes * fraction)


def gpu_kv_budget(settings: AttentionSettings, free_bytes: int, block_bytes: int) -> int:
    """The size of a GPU's KV cache. `free_bytes` is measured once the weights, links and buffers have their memory."""
    left_bytes = max(free_bytes - _GPU_HEADROOM_BYTES, 0)
    if settings.kv_cache_bytes <= left_bytes:
        return settings.kv_cache_bytes
    if settings.kv_cache_may_shrink and left_bytes >= block_bytes:
        return left_bytes
    raise ConfigError(
        f"the GPU has {left_bytes >> 20:,} MiB left, too little for the KV cache: lower attention.kv_cache,"
        " attention.max_batch_tokens or experts.hbm"
    )


def dram_budget(share_bytes: int, free_bytes: int) -> int:
    """What "auto" gives experts in DRAM. It leaves memory for KV caches, links, and workers that join later."""
    return share_bytes if share_bytes <= _DRAM_FIT_FRACTION * free_bytes else int(_DRAM_TIER_FRACTION * free_bytes)


def hbm_budget(share_bytes: int, free_bytes: int, taken_bytes: int = 0, awaits_links: bool = False) -> int:
    """What "auto" gives experts on a GPU.

    `free_bytes` leaves out what else the worker is known to need, and includes the `taken_bytes` that its experts
    already have. They keep as much of that as they need. A worker that `awaits_links` leaves room for those.
    """
    tier_bytes = int(_HBM_TIER_FRACTION * free_bytes)
    budget_bytes = share_bytes if share_bytes <= free_bytes else tier_bytes
    if awaits_links:
        budget_bytes = min(budget_bytes, tier_bytes)
    if budget_bytes < min(share_bytes, _WORTH_A_RESIZE * taken_bytes):
        return min(share_bytes, taken_bytes)
    return budget_bytes


def hbm_kept_free(kv_cache_bytes: int | None) -> int:
    """The GPU memory that a starting worker keeps its experts out of.

    `kv_cache_bytes` is None in an expert worker, and 0 for a KV cache that takes what the experts leave.
    """
    working_bytes = _GPU_HEADROOM_BYTES + _BUFFER_ALLOWANCE_BYTES["cuda"]
    if kv_cache_bytes is None:
        return working_bytes
    return working_bytes + (kv_cache_bytes or _MIN_GPU_KV_BYTES)


def min_expert_budget(tier: str, weights: WeightSizes) -> int:
    """Roughly what a tier needs to run one expert at a time. DRAM also has a buffer to read one into."""
    return max(weights.expert_bytes) * (2 if tier == "dram" else 1)


def _table_bytes(spec: ModelSpec, settings: FootprintSettings) -> int:
    ropes = {layer.mixer.rope for layer in spec.layers}
    rotations_bytes = 4 * settings.max_model_len * sum(rope.dim for rope in ropes)
    # The other tables have a row for each sequence. On a CPU, a row takes memory only once it is used.
    rows = settings.max_running if settings.device == "cuda" else settings.running or settings.max_running
    block_table_bytes = 4 * len(spec.cache.groups) * blocks_for(settings.max_model_len)
    penalty_bytes = 5 * spec.vocab_size
    return rotations_bytes + rows * (block_table_bytes + penalty_bytes)


def _attention_step_bytes(spec: ModelSpec, settings: FootprintSettings) -> int:
    rows = settings.step_tokens or settings.max_batch_tokens
    logit_bytes = 4 * (settings.running or settings.max_running) * spec.vocab_size
    experts_bytes = 0 if settings.peers else _expert_pass_bytes(spec, settings, rows)
    return 4 * _LIVE_ROW_TENSORS * rows * spec.width + logit_bytes + experts_bytes


def _expert_pass_bytes(spec: ModelSpec, settings: FootprintSettings, rows: int) -> int:
    """A pass over the experts holds each (row, expert) pair three times: as input, inside the expert, and as output."""
    return rows * spec.top_k * (2 * spec.width + spec.expert_width) * ELEMENT_BYTES[settings.weights.dtype]


def _without_zeros(parts: dict[str, int]) -> dict[str, int]:
    return {name: size_bytes for name, size_bytes in parts.items() if size_bytes}
