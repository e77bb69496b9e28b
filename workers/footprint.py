"""The memory that a worker needs, part by part, and the rules that choose a budget when the config says "auto".

The planner, the layout and the workers all take their figures from here. It does not import torch.
"""

from dataclasses import dataclass

from moesaic.protos.contracts.images import ENCODER_CACHE_BYTES, HELD_IMAGE_TOKENS
from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import ELEMENT_BYTES, MAX_MICRO_BATCHES, AttentionSettings
from moesaic.protos.errors import ConfigError
from moesaic.workers.exchange.protocol.payloads import Payloads
from moesaic.workers.kernels.formats import Quantization
from moesaic.workers.models.layers.cache_spec import CacheLimits, total_bytes
from moesaic.workers.models.layers.memory import Point
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.services.tables_interface import TableSpec
from moesaic.workers.weight_sizes import WeightSizes

PROCESS_BYTES = {"cpu": 300 << 20, "cuda": 2 << 30}  # the host memory of Python and torch, without tensors
_GPU_HEADROOM_BYTES = 2 << 30  # for links that come later, and for fragmentation
GPU_RESERVE_BYTES = _GPU_HEADROOM_BYTES + (512 << 20)  # with the CUDA context
NCCL_LINK_BYTES = 400 << 20  # assumed, for a link's two communicators together
# A CPU's buffers take memory only once touched, so reserving their full size would refuse clusters that run well.
_CPU_BUFFER_BYTES = 100 << 20
GPU_WORKING_BYTES = _GPU_HEADROOM_BYTES + (1 << 30)  # experts leave this much free, for buffers and links too
MAX_GRAPH_TOKENS = 1024  # of the largest step that is a CUDA graph
_ATTENTION_SCRATCH_BYTES = 270 << 20  # the most that a GPU's attention takes for its partial sums
_LIVE_ROW_TENSORS = 6  # float32 tensors of a step's rows that exist at the same time

_ENCODING_BYTES = 768 << 20  # assumed, for transformers itself, a decoded image, and the tower's work on it

_DRAM_FIT_FRACTION = 0.9  # of the free memory: experts up to this size are all held
_DRAM_TIER_FRACTION = 0.75  # of the free memory: what larger experts get
_HBM_TIER_FRACTION = 0.9  # of a GPU's free memory, for experts that must leave room for something of unknown size
_WORTH_A_RESIZE = 1.05  # times the size of a GPU's tier, since its free memory varies a little all the time
_CPU_KV_FRACTION = 0.25  # of the host memory that the weights leave, so that there is room for more workers
_KV_DRAM_FRACTION = 0.25  # of the host memory that a GPU node's workers leave
_POOL_GROWTH = 3  # that fraction leaves room for this many times the first number of attention workers
_ROW_CACHE_FRACTION = 0.1  # of a GPU's spare memory, since most of that is worth more as KV cache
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
    split: int = 1  # the most attention workers that share a request
    link_format: str = "exact"
    uses_nccl: bool = False
    uses_ipc: bool = False  # for all its links, which then have no communicators
    fp8_rows: Quantization | None = None  # the form of a request's rows, if they are known to be FP8
    dense_bytes: int | None = None  # its budget for dense weights; None holds them all
    kv_cache_bytes: int = 0
    share_bytes: int = 0  # the size of the experts and the memory tables' sections that it serves
    hbm_bytes: int = 0  # its budget for them on a GPU, or 0 while that is not known
    dram_bytes: int | None = None  # its budget for them in host memory; None holds them all
    # The planner knows these three. Otherwise the worker is taken to reach its limits, in a typical process.
    running: int | None = None  # sequences
    step_tokens: int | None = None
    process_bytes: int | None = None


@dataclass(frozen=True)
class Footprint:
    """A worker's memory in bytes, by the names that `moesaic plan` gives its parts. Empty parts are left out."""

    host: dict[str, int]
    gpu: dict[str, int]
    reserved_bytes: int  # the host memory that a node sets aside for the worker, without its experts


def footprint(spec: ModelSpec, worker: FootprintSettings) -> Footprint:
    parts = _attention_parts(spec, worker) if worker.role.attends else _expert_parts(spec, worker)
    parts["lookups"] = _lookup_bytes(spec, worker)
    if worker.uses_nccl and spec.routed_layers:
        parts["links"] += worker.peers * NCCL_LINK_BYTES
    process_bytes = worker.process_bytes or PROCESS_BYTES[worker.device]
    dram_bytes = worker.share_bytes if worker.dram_bytes is None else min(worker.share_bytes, worker.dram_bytes)
    if worker.device == "cpu":
        reserved_bytes = process_bytes + parts.get("dense weights", 0) + parts.get("KV cache", 0) + _CPU_BUFFER_BYTES
        return Footprint(_without_zeros({"process": process_bytes, **parts, "experts": dram_bytes}), {}, reserved_bytes)
    # Any expert may be evicted from HBM, so DRAM has use for the whole share unless HBM holds it all.
    host = {"process": process_bytes, "experts": dram_bytes if worker.hbm_bytes < worker.share_bytes else 0}
    gpu = {"reserve": GPU_RESERVE_BYTES, **parts, "experts": min(worker.share_bytes, worker.hbm_bytes)}
    return Footprint(_without_zeros(host), _without_zeros(gpu), process_bytes)


def encoder_bytes(tower_elements: int) -> int:
    """The host memory of an encoder worker. It is sized for float32, in which some processors run every tower."""
    return PROCESS_BYTES["cpu"] + tower_elements * ELEMENT_BYTES["float32"] + ENCODER_CACHE_BYTES + _ENCODING_BYTES


def image_rows_bytes(spec: ModelSpec, dtype: str) -> int:
    """The host memory in which an attention worker holds the rows of images that it has yet to compute."""
    layers = 1 + spec.vision.deep_layers if spec.vision else 0
    return HELD_IMAGE_TOKENS * layers * spec.width * ELEMENT_BYTES[dtype]


def table_rows(max_running: int, max_jobs: int, max_batch_tokens: int) -> int:
    """The sequences that an attention worker's tables have rows for: `max_running`, unless it can never be reached."""
    return min(max_running, max(max_jobs, max_batch_tokens))


def sequence_kv_bytes(spec: ModelSpec, dtype: str, tokens: int) -> int:
    """The cache that one sequence of this length needs, with any recurrent states."""
    return total_bytes(spec.cache.sequence_blocks(tokens), spec.cache.block_bytes(ELEMENT_BYTES[dtype]))


def largest_kv_budget(spec: ModelSpec, worker: FootprintSettings) -> int:
    """The most that "auto" gives a KV cache: enough for every running sequence to fill the context."""
    blocks = spec.cache.roomy_blocks(CacheLimits(worker.max_running, worker.max_model_len, worker.max_batch_tokens))
    return max(total_bytes(blocks, spec.cache.block_bytes(ELEMENT_BYTES[worker.weights.dtype])), _MIN_KV_BYTES)


def cpu_kv_budget(spare_bytes: int, workers: int = 1, max_workers: int = 1) -> int:
    """The part of a CPU worker's spare memory that "auto" allows its KV cache, in a pool that may grow."""
    fraction = _CPU_KV_FRACTION * min(_POOL_GROWTH * workers / max_workers, 1)
    return int(spare_bytes * fraction)


def kv_dram_budget(device: str, spare_bytes: int) -> int:
    """What "auto" gives a node's KV tier in DRAM. A CPU worker's own cache is in DRAM already."""
    return int(_KV_DRAM_FRACTION * spare_bytes) if device == "cuda" else 0


def gpu_kv_budget(settings: AttentionSettings, free_bytes: int, least_bytes: int) -> int:
    """The size of a GPU's KV cache. `free_bytes` is measured once the weights, links and buffers have their memory."""
    left_bytes = max(free_bytes - _GPU_HEADROOM_BYTES, 0)
    if settings.kv_cache_bytes <= left_bytes:
        return settings.kv_cache_bytes
    if settings.kv_cache_may_shrink and left_bytes >= least_bytes:
        return left_bytes
    raise ConfigError(
        f"the GPU has {left_bytes >> 20:,} MiB left, too little for the KV cache: lower attention.kv_cache,"
        " attention.max_batch_tokens or experts.hbm"
    )


def dram_budget(share_bytes: int, free_bytes: int) -> int:
    """What "auto" gives experts in DRAM. It leaves memory for KV caches, links, and workers that join later."""
    return share_bytes if share_bytes <= _DRAM_FIT_FRACTION * free_bytes else int(_DRAM_TIER_FRACTION * free_bytes)


def dense_budget(weights: WeightSizes, free_bytes: int, wanted_bytes: int = 0) -> int | None:
    """What "auto" gives dense weights, or None if they fit in `free_bytes`, which leave out all else that is needed.

    Once some layers must stream, it also leaves room for what else is `wanted`, and for some experts.
    """
    if weights.dense_bytes <= free_bytes:
        return None
    return max(int(_DRAM_TIER_FRACTION * (free_bytes - wanted_bytes)), weights.least_dense_bytes)


def dense_dram_budget(weights: WeightSizes, shared_bytes: int | None, spare_bytes: int) -> int:
    """The host memory for a GPU's streamed layers. If the worker has experts with a budget, they share that."""
    if shared_bytes is None:
        return int(_DRAM_TIER_FRACTION * spare_bytes)
    return max(shared_bytes - min_expert_budget("dram", weights), 0)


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


def table_budgets(
    experts_bytes: int, hbm_bytes: int | None, dram_bytes: int | None, auto_hbm_bytes: int, is_colocated: bool
) -> tuple[int, int | None]:
    """What memory tables get of a worker's HBM and DRAM budgets: all that its experts leave.

    Experts come first, because a missing expert costs megabytes to load, and a row kilobytes. If `hbm_bytes` is None,
    the tables get `auto_hbm_bytes`. If `dram_bytes` is None, they have no limit in DRAM either.
    """
    left_hbm_bytes = auto_hbm_bytes if hbm_bytes is None else max(hbm_bytes - experts_bytes, 0)
    experts_stay_in_hbm = is_colocated and hbm_bytes is not None and hbm_bytes >= experts_bytes
    if dram_bytes is None or experts_stay_in_hbm:
        return left_hbm_bytes, dram_bytes
    return left_hbm_bytes, max(dram_bytes - experts_bytes, 0)


def table_hbm_budget(share_bytes: int, spare_bytes: int, beside_kv_cache: bool = False) -> int:
    """What "auto" gives memory tables on a GPU, out of what is spare once all else has what it needs."""
    if share_bytes <= spare_bytes:
        return share_bytes
    return int(max(spare_bytes, 0) * (_ROW_CACHE_FRACTION if beside_kv_cache else _HBM_TIER_FRACTION))


def tables_taking_turns(spec: ModelSpec) -> list[list[TableSpec]]:
    """The memory tables, in groups of which no two are in one lookup."""
    groups: list[list[TableSpec]] = []
    for table in spec.memory_tables:
        beside = {other for memory in spec.memories if table in memory.tables for other in memory.tables}
        if group := next((group for group in groups if beside.isdisjoint(group)), None):
            group.append(table)
        else:
            groups.append([table])
    return groups


def found_rows_bytes(table: TableSpec, tokens: int, element_bytes: int) -> int:
    """The most bytes that the distinct rows of one lookup can take."""
    return min(tokens * table.rows_per_token, table.rows) * table.width * element_bytes


def attention_room(spec: ModelSpec, settings: AttentionSettings) -> int:
    """The GPU memory that colocated experts leave for the KV cache and the tables, which are allocated after them."""
    rows = table_rows(settings.max_running, settings.max_jobs, settings.max_batch_tokens)
    kv_bytes = _MIN_GPU_KV_BYTES if settings.kv_cache_may_shrink else settings.kv_cache_bytes
    return kv_bytes + rows * _table_row_bytes(spec, settings.max_model_len)


def sibling_bytes(spec: ModelSpec, dtype: str, device: str, split: int, step_tokens: int) -> int:
    """What sharing requests takes: each helper's context and range on their way, and a GPU's links in both roles."""
    step_bytes = total_bytes([blocks_for(step_tokens)], spec.cache.block_bytes(ELEMENT_BYTES[dtype])[:1])
    return (split - 1) * ((split + 2) * step_bytes + (2 * NCCL_LINK_BYTES if device == "cuda" else 0))


def min_expert_budget(tier: str, weights: WeightSizes) -> int:
    """Roughly what a tier needs to run one expert at a time. DRAM also has a buffer to read one into."""
    return max(weights.expert_bytes, default=0) * (2 if tier == "dram" else 1)


def _attention_parts(spec: ModelSpec, worker: FootprintSettings) -> dict[str, int]:
    running = worker.running or worker.max_running
    rows = worker.step_tokens or worker.max_batch_tokens
    rotations_bytes = 4 * worker.max_model_len * sum(rope.dim for rope in spec.ropes)
    # On a CPU, a table's row takes memory only once a sequence uses it.
    used_rows = worker.max_running if worker.device == "cuda" else running
    tables_bytes = rotations_bytes + used_rows * _table_row_bytes(spec, worker.max_model_len)
    step_bytes = rows * _row_bytes(spec) + 4 * running * spec.vocab_size
    # An `ipc` link has its requests in its outbox instead of the pool, and they take the same room there.
    link_bytes = _payloads(spec, worker).pool_bytes(worker.peers, worker.max_batch_tokens)
    return {
        "dense weights": worker.weights.residency(worker.dense_bytes).taken_bytes + worker.weights.drafting_bytes,
        "KV cache": worker.kv_cache_bytes,
        "buffers": tables_bytes + step_bytes + (0 if worker.peers else _expert_pass_bytes(spec, worker, rows)),
        "links": link_bytes if worker.peers and spec.routed_layers else 0,
        "siblings": sibling_bytes(spec, worker.weights.dtype, worker.device, worker.split, worker.max_batch_tokens),
        "graphs": _graph_bytes(spec, worker) if worker.device == "cuda" else 0,
    }


def _row_bytes(spec: ModelSpec) -> int:
    of_memories = max((memory.token_bytes for memory in spec.memories), default=0)
    return 4 * _LIVE_ROW_TENSORS * spec.width + spec.layers[0].residual.token_bytes(spec.width) + of_memories


def _graph_bytes(spec: ModelSpec, worker: FootprintSettings) -> int:
    """Each micro-batch's graphs have memory of their own, and the n-th gets at most 1/n of a step."""
    token_bytes = _row_bytes(spec) + max(mixer.token_bytes for mixer in spec.mixers)
    tokens = min(worker.max_batch_tokens, MAX_GRAPH_TOKENS)
    parts = range(1, 1 + (MAX_MICRO_BATCHES if worker.peers else 1))
    return sum(_ATTENTION_SCRATCH_BYTES + tokens // count * token_bytes for count in parts)


def _lookup_bytes(spec: ModelSpec, worker: FootprintSettings) -> int:
    """The memory for the rows that lookups fetch, assuming that no table is resident.

    A row exists three times: as it arrives, once it is put in order with those from other places, and where kernels
    read it or a reply is sent from.
    """

    def size(table: TableSpec) -> int:
        return found_rows_bytes(table, worker.max_batch_tokens, ELEMENT_BYTES[worker.weights.dtype])

    def under_way(point: Point) -> int:
        return sum(size(table) for own in spec.memories if own.start <= point <= own.use for table in own.tables)

    most_bytes = max((under_way(memory.start) for memory in spec.memories), default=0)
    if not worker.role.attends:
        return 3 * most_bytes * worker.peers // worker.pool_workers
    return 2 * most_bytes + sum(max(map(size, group)) for group in tables_taking_turns(spec))


def _expert_parts(spec: ModelSpec, worker: FootprintSettings) -> dict[str, int]:
    if not spec.routed_layers:
        return {}
    payloads = _payloads(spec, worker)
    rows = worker.max_batch_tokens
    if worker.uses_ipc:  # an outbox holds only replies, and all links' calls are merged in one set of buffers
        outbox_bytes = sum(sizes.replies_bytes for sizes in payloads.buffer_sizes(rows))
        inside_bytes = rows * spec.top_k * spec.expert_width * ELEMENT_BYTES[worker.weights.dtype]
        merged_bytes = payloads.request_bytes(rows) + rows * spec.top_k * payloads.row_bytes
        return {"buffers": merged_bytes + inside_bytes, "links": worker.peers * outbox_bytes}
    pool_bytes = _expert_pass_bytes(spec, worker, worker.peers * rows)
    return {"buffers": pool_bytes // worker.pool_workers, "links": worker.peers * payloads.pool_bytes(1, rows)}


def _table_row_bytes(spec: ModelSpec, max_model_len: int) -> int:
    """One sequence's int32 block tables, and its penalties: a flag and a float32 for each token of the vocabulary."""
    return 4 * len(spec.cache.groups) * blocks_for(max_model_len) + 5 * spec.vocab_size


def _payloads(spec: ModelSpec, worker: FootprintSettings) -> Payloads:
    return Payloads(spec.expert_row_width, spec.top_k, worker.weights.dtype, worker.link_format, worker.fp8_rows)


def _expert_pass_bytes(spec: ModelSpec, worker: FootprintSettings, rows: int) -> int:
    """A pass over the experts holds each (row, expert) pair three times: as input, inside the expert, and as output."""
    return rows * spec.top_k * (2 * spec.expert_row_width + spec.expert_width) * ELEMENT_BYTES[worker.weights.dtype]


def _without_zeros(parts: dict[str, int]) -> dict[str, int]:
    return {name: size_bytes for name, size_bytes in parts.items() if size_bytes}
