"""What the controller tells a worker or a router at its start, and what a worker answers."""

from dataclasses import dataclass, field
from pathlib import Path

from moesaic.protos.admin_pb2 import WorkerStatus
from moesaic.protos.contracts.checkpoint_files import Digests
from moesaic.protos.contracts.request_defaults import ChatSettings, SamplingDefaults
from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.process.network import Address

# How far a worker may run ahead of a router. Unbounded, a fast worker would bury a busy router in reports, and a stop
# string or a cancel would come ever later.
MAX_UNREAD_STEPS = 64
# A pass over one layer's experts that takes this long is stuck, though its worker's heartbeats go on.
STUCK_AFTER_S = 300.0
MAX_MICRO_BATCHES = 4
HBM_SHARE = 0.9  # of a GPU's free memory, for experts that must leave room for something of unknown size
MAX_WORKERS = 1024  # in a pool


@dataclass(frozen=True)
class RoceSettings:
    """None leaves the choice to NCCL."""

    cards: str | None = None
    interface: str | None = None
    traffic_class: int | None = None


@dataclass(frozen=True)
class WorkerSettings:
    id: str
    host: str  # where it listens
    folder: Path
    fingerprint: str  # of the checkpoint as the controller saw it
    dtype: str
    device: str  # "cpu" or "cuda"
    kernels: str  # for the CPU; or "auto", which only the worker's own processor can settle
    threads: int
    peer_timeout_s: float
    link: str  # or "auto", which each link's handshake settles
    roce: RoceSettings
    secret: str = field(repr=False)  # the cluster's
    link_format: str = "exact"
    merge_calls: bool = True
    dram_bytes: int | None = None  # for its experts; None holds all of them
    hbm_bytes: int | None = None  # None follows from the GPU's free memory
    number: int = 0  # in its pool
    digests: Digests | None = None  # of the files behind `fingerprint`, to name those that differ


@dataclass(frozen=True)
class AttentionSettings:
    kv_cache_bytes: int
    kv_cache_may_shrink: bool  # to what a GPU has left
    cuda_graphs: bool
    prefix_cache: bool
    max_batch_tokens: int
    max_running: int
    max_model_len: int
    micro_batches: int | None = None  # None chooses for each step
    shares_cores: bool = False  # with all of the expert workers
    max_jobs: int = 2048  # running or waiting, from all routers


@dataclass(frozen=True)
class TlsSettings:
    certificate: Path
    key: Path


@dataclass(frozen=True)
class FallbackSettings:
    address: str  # of another cluster's gRPC port
    api_key: str | None = field(default=None, repr=False)
    tls: bool | Path = False  # or the certificates to trust


@dataclass(frozen=True)
class DeploymentSettings:
    """What a router must know of one checkpoint that it serves."""

    name: str  # that clients use
    source: str  # the hub id or the folder that the user gave
    folder: Path
    vocab_size: int
    max_model_len: int
    prefix_cache: bool = True  # whether the workers have one
    sampling: SamplingDefaults = field(default_factory=SamplingDefaults)
    chat: ChatSettings = field(default_factory=ChatSettings)
    digests: Digests | None = None  # that the small files in `folder` must have


@dataclass(frozen=True)
class RouterSettings:
    """A router's own settings, and the deployment that it starts with."""

    deployment: DeploymentSettings
    max_requests: int
    peer_timeout_s: float
    secret: str = field(repr=False)
    ageing_s: float = 10.0  # the wait that makes up for one level of priority
    tenants: tuple[Tenant, ...] = ()  # with none, no key is needed
    tls: TlsSettings | None = None
    recovery_timeout_s: float = 300.0  # how long a request waits for a worker
    fallback: FallbackSettings | None = None
    allowed_origins: tuple[str, ...] = ()  # of the web pages that may call it
    max_prompt_tokens: int = 1 << 23  # of all requests that run or wait
    keep_alive_s: float = 120.0  # of an idle HTTP connection


@dataclass(frozen=True)
class WorkerInfo:
    address: Address
    status: WorkerStatus  # the fields that only the worker knows


def expert_budget(all_bytes: int, free_bytes: int) -> int:
    """What "auto" gives experts of that size in DRAM. The rest is for KV caches, links, and workers that join later."""
    return all_bytes if all_bytes <= 0.9 * free_bytes else int(0.75 * free_bytes)


def hbm_budget(all_bytes: int, free_bytes: int) -> int:
    """The same on a GPU, which has one worker. `free_bytes` leaves out what that worker is known to need."""
    return all_bytes if all_bytes <= free_bytes else int(HBM_SHARE * free_bytes)
