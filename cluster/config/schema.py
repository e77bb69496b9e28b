"""The config's keys, defaults and allowed values. docs/configuration.md explains each key."""

import datetime
import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field

from moesaic.cluster.config.sections import Integer, Number, Positive, Section, Size, Version, from_text
from moesaic.cluster.user_io.text_files import typed_path
from moesaic.protos.contracts.images import MAX_IMAGE_TOKENS
from moesaic.protos.contracts.settings import MAX_DRAFT_TOKENS, MAX_GROUPS, MAX_MICRO_BATCHES, MAX_SPLIT, MAX_WORKERS

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONFIG_VERSION = 1
MAX_ROUTERS = 256
MAX_DEPLOYMENTS = 32
MAX_INT32 = 2**31 - 1  # the largest number that the gRPC messages hold


def _split_origins(value: Any) -> Any:
    """Commas and spaces separate origins too, in a single value and inside a list's items."""
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | None) for item in items):
        return value
    return " ".join(filter(None, items)).replace(",", " ").split()


def _as_browsers_spell(origin: str) -> str:
    """Browsers send an origin in lower case, without a final slash, and without its scheme's usual port."""
    return re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin.lower().removesuffix("/"))


def _as_folder(text: str) -> str | None:
    if text.lower() in ("", "true", "false", "on", "off", "yes", "no", "none", "0", "1"):  # nobody means those
        return None
    return "auto" if text.lower() == "auto" else str(typed_path(text).absolute())


def _as_cache_place(text: str) -> str | None:
    return "off" if text.lower() == "off" else _as_folder(text)


ANY_CASE = from_text(str.lower)
BLANK_IS_NONE = from_text(lambda text: text or None)  # so that a key can be cleared where it would be inherited
Value = TypeVar("Value")
Auto = Annotated[Literal["auto"], ANY_CASE]
Count = Annotated[Integer, Field(ge=1, le=MAX_INT32)]
CountFromZero = Annotated[Integer, Field(ge=0, le=MAX_INT32)]
Port = Annotated[Integer, Field(ge=0, le=65535)]
Name = Annotated[str, BLANK_IS_NONE, Field(description="a name")]
File = Annotated[
    Path | None, Field(description="a path"), from_text(lambda text: typed_path(text).absolute() if text else None)
]
CachePlace = Annotated[str, Field(description="auto, off or a folder"), from_text(_as_cache_place)]
Folder = Annotated[str, Field(description="auto or a folder"), from_text(_as_folder)]
Date = Annotated[datetime.date, Field(description="a date such as 2026-01-31"), from_text(datetime.date.fromisoformat)]
Address = Annotated[
    Annotated[str, Field(pattern=r"^[^\s/]+:\d{1,5}$")] | None,
    Field(description="a gRPC address, as HOST:PORT"),
    BLANK_IS_NONE,
]
Url = Annotated[
    Annotated[str, Field(pattern=r"^https?://[^\s/]+(/\S*)?$")] | None,
    Field(description="a URL such as http://collector:4318"),
    BLANK_IS_NONE,
]
_Origin = Annotated[str, Field(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[^/*?#@]+)$"), from_text(_as_browsers_spell)]
Origins = Annotated[
    tuple[_Origin, ...],
    Field(description="a list of origins such as https://chat.example.com, or '*'"),
    BeforeValidator(_split_origins),
]
Device = Annotated[str, Field(pattern="^(auto|cpu|cuda)$", description="auto or cpu or cuda"), ANY_CASE]
Threads = Annotated[Integer, Field(ge=1, le=1024)]
Groups = Annotated[Integer, Field(ge=1, le=MAX_GROUPS)]
Probability = Annotated[Number, Field(ge=0, le=1)]
Penalty = Annotated[Number, Field(ge=-2, le=2)]


def or_auto(value: Value | Auto, auto: Value) -> Value:
    """Return the value, or the argument `auto` if the config says "auto"."""
    return auto if value == "auto" else value


class TlsConfig(Section):
    """The files with which the router serves TLS."""

    certificate: File = None
    key: File = None


class FallbackConfig(Section):
    """What takes a model's requests while it cannot serve: another cluster, another server, or another model here."""

    address: Address = None
    url: Url = None
    model: Annotated[str | None, BLANK_IS_NONE, Field(description="a name")] = None
    key_file: File = None
    tls: bool = False
    tls_ca: File = None


class RouterConfig(Section):
    """The routers' ports, queue limits and access rules."""

    replicas: Annotated[Integer, Field(ge=1, le=MAX_ROUTERS)] = 1
    host: Name = "127.0.0.1"
    grpc_port: Port = 50051
    http_port: Port = 8000
    max_requests: Count = 2048
    max_prompt_tokens: Count = 1 << 23
    model_name: Auto | Name = "auto"
    ageing_s: Positive = 10.0
    scheduling: Annotated[Literal["fair", "learned"], ANY_CASE] = "fair"
    keys_file: File = None
    allowed_origins: Origins = ()
    keep_alive_s: Positive = 120.0
    stored_responses: Size = 256 << 20
    otlp_endpoint: Url = None
    tls: TlsConfig = TlsConfig()
    fallback: FallbackConfig = FallbackConfig()


class SamplingConfig(Section):
    """The defaults for the sampling fields that a request leaves unset."""

    defaults: Annotated[Literal["checkpoint", "neutral"], ANY_CASE] = "checkpoint"
    max_tokens: Annotated[Count | None, BLANK_IS_NONE] = None
    temperature: Annotated[Annotated[Number, Field(ge=0)] | None, BLANK_IS_NONE] = None
    top_k: Annotated[CountFromZero | None, BLANK_IS_NONE] = None
    top_p: Annotated[Probability | None, BLANK_IS_NONE] = None
    min_p: Annotated[Probability | None, BLANK_IS_NONE] = None
    repetition_penalty: Annotated[Annotated[Number, Field(ge=0.01, le=100)] | None, BLANK_IS_NONE] = None
    frequency_penalty: Annotated[Penalty | None, BLANK_IS_NONE] = None
    presence_penalty: Annotated[Penalty | None, BLANK_IS_NONE] = None


class ChatConfig(Section):
    """The rules for turning a chat into a prompt, and for finding stop strings in its answer."""

    special_tokens: Annotated[Literal["text", "control"], ANY_CASE] = "text"
    stop_strings: Annotated[Literal["answer", "plain_text"], ANY_CASE] = "answer"
    date: Auto | Date = "auto"
    template: File = None


class LogConfig(Section):
    """What is logged, and where."""

    level: Annotated[Literal["info", "warning"], ANY_CASE] = "info"
    file: File = None


class AttentionConfig(Section):
    """The pool of attention workers."""

    workers: Auto | Annotated[Integer, Field(ge=1, le=MAX_WORKERS)] = "auto"
    device: Device = "auto"
    threads: Auto | Threads = "auto"
    weights: Auto | Size = "auto"
    kv_cache: Auto | Size = "auto"
    kv_dtype: Annotated[Literal["auto", "int8"], ANY_CASE] = "auto"
    kv_dram: Auto | Size = "auto"
    kv_disk: Size = 0
    kv_disk_path: Folder = "auto"
    prefix_cache: bool = True
    max_batch_tokens: Auto | Annotated[Integer, Field(ge=1, le=65536)] = "auto"
    max_running: Count = 256
    cuda_graphs: bool = True
    routed_experts: bool = False
    split: Auto | Annotated[Integer, Field(ge=1, le=MAX_SPLIT)] = 1


class PrefillConfig(Section):
    """The pool of prefill workers. They have the attention workers' other settings."""

    workers: Annotated[Integer, Field(ge=0, le=MAX_WORKERS)] = 0
    threads: Auto | Threads = "auto"
    min_tokens: Auto | Count = "auto"


class EncoderConfig(Section):
    """The pool of encoder workers, which turn images into rows."""

    workers: Auto | Annotated[Integer, Field(ge=0, le=MAX_WORKERS)] = "auto"
    threads: Auto | Threads = "auto"
    max_image_tokens: Annotated[Integer, Field(ge=1, le=MAX_IMAGE_TOKENS)] = 4096


class SpeculationConfig(Section):
    """How attention workers guess tokens ahead."""

    method: Annotated[Literal["auto", "off", "suffix", "mtp", "draft"], ANY_CASE] = "auto"
    draft_model: Annotated[str | None, BLANK_IS_NONE, Field(description="a name")] = None
    tokens: Auto | Annotated[Integer, Field(ge=1, le=MAX_DRAFT_TOKENS)] = "auto"


class ExpertsConfig(Section):
    """The pool of expert workers."""

    workers: Auto | Annotated[Integer, Field(ge=0, le=MAX_WORKERS)] = "auto"
    device: Device = "auto"
    threads: Auto | Threads = "auto"
    merge_calls: bool = True
    copies: Count = 1
    rebalance_s: Positive = 60.0
    hbm: Auto | Size = "auto"
    dram: Auto | Size = "auto"
    disk_cache: CachePlace = "auto"


class RoceConfig(Section):
    """NCCL's settings for RDMA over Ethernet (RoCE)."""

    cards: Auto | Name = "auto"
    interface: Auto | Name = "auto"
    traffic_class: Auto | Annotated[Integer, Field(ge=0, le=255)] = "auto"


class ExchangeConfig(Section):
    """The links between attention workers and expert workers."""

    link: Annotated[Literal["auto", "nccl", "ipc", "gloo", "shm", "tcp"], ANY_CASE] = "auto"
    format: Annotated[Literal["exact", "compact"], ANY_CASE] = "exact"
    roce: RoceConfig = RoceConfig()
    micro_batches: Auto | Annotated[Integer, Field(ge=1, le=MAX_MICRO_BATCHES)] = "auto"


class ExpertBounds(Section):
    """The autoscaler's limits for the expert pool."""

    min: Auto | Count = "auto"
    max: Count = 4


class PrefillBounds(Section):
    """The autoscaler's limits for the prefill pool."""

    min: Count = 1
    max: Count = 4


class EncoderBounds(PrefillBounds):
    """The autoscaler's limits for the encoder pool."""


class AttentionBounds(Section):
    """The autoscaler's limits and target for the attention pool."""

    min: Count = 1
    max: Count = 4
    standby: CountFromZero = 0
    target_qps: Auto | Positive = "auto"


class GroupBounds(Section):
    """The autoscaler's limits for the number of groups."""

    min: Auto | Groups = "auto"
    max: Auto | Groups = "auto"


class AutoscaleConfig(Section):
    """The autoscaler's settings."""

    enabled: bool = False
    max_queue_s: Positive = 2.0
    down_after_s: Positive = 60.0
    attention: AttentionBounds = AttentionBounds()
    prefill: PrefillBounds = PrefillBounds()
    encoder: EncoderBounds = EncoderBounds()
    experts: ExpertBounds = ExpertBounds()
    groups: GroupBounds = GroupBounds()


class ModelKeys(Section):
    """The settings that each deployment has for itself."""

    model: Name = DEFAULT_MODEL
    revision: Auto | Name = "auto"
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], ANY_CASE] = "auto"
    activations: Annotated[Literal["auto", "model", "int8", "fp8"], ANY_CASE] = "auto"
    max_model_len: Auto | Annotated[Integer, Field(ge=2, le=MAX_INT32)] = "auto"
    kernels: Annotated[Literal["auto", "amx", "avx512_bf16", "avx512", "avx2", "portable", "reference"], ANY_CASE] = (
        "auto"
    )
    groups: Groups = 1
    cpu_workers_per_node: Auto | Count = "auto"
    bind_numa: bool = True
    sampling: SamplingConfig = SamplingConfig()
    chat: ChatConfig = ChatConfig()
    attention: AttentionConfig = AttentionConfig()
    prefill: PrefillConfig = PrefillConfig()
    encoder: EncoderConfig = EncoderConfig()
    speculation: SpeculationConfig = SpeculationConfig()
    experts: ExpertsConfig = ExpertsConfig()
    exchange: ExchangeConfig = ExchangeConfig()
    autoscale: AutoscaleConfig = AutoscaleConfig()


class DeploymentConfig(ModelKeys):
    """A further deployment that the cluster starts with."""

    model: Name
    name: Auto | Name = "auto"
    share: Annotated[Number, Field(gt=0, lt=1, description="a number between 0 and 1")] | None = None


class Config(ModelKeys):
    """All the settings of a cluster and of its first deployment, as the user gave them."""

    version: Version = CONFIG_VERSION
    peer_timeout_s: Positive = 1.5
    replace_after_s: Positive = 10.0
    recovery_timeout_s: Positive = 300.0
    drain_timeout_s: Positive = 30.0
    stall_timeout_s: Positive = 300.0
    log: LogConfig = LogConfig()
    router: RouterConfig = RouterConfig()
    deployments: Annotated[
        tuple[DeploymentConfig, ...],
        Field(max_length=MAX_DEPLOYMENTS - 1, description=f"a list of up to {MAX_DEPLOYMENTS - 1} sections"),
    ] = ()
