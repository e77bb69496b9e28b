"""The config's keys, defaults and allowed values. docs/configuration.md explains each."""

import datetime
import math
from pathlib import Path
from typing import Annotated, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict

from moesaic.cluster.config.value_types import (
    any_name,
    between,
    day,
    flag,
    grpc_address,
    one_of,
    origins,
    positive,
    read_with,
    whole,
)
from moesaic.cluster.user_io.byte_sizes import parse_size
from moesaic.cluster.user_io.paths import typed_path
from moesaic.protos.contracts.settings import MAX_MICRO_BATCHES, MAX_WORKERS

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONFIG_VERSION = 1

Auto: TypeAlias = Literal["auto"]
Value = TypeVar("Value")


def or_auto(value: Value | Auto, auto: Value) -> Value:
    """The value, or `auto` if the config leaves it open."""
    return auto if value == "auto" else value


Count = Annotated[int, read_with(whole(1))]
AutoCount = Annotated[int | Auto, read_with(whole(1), auto=True)]
Size = Annotated[int, read_with(parse_size)]
AutoSize = Annotated[int | Auto, read_with(parse_size, auto=True)]
Port = Annotated[int, read_with(whole(0, 65535))]
Threads = Annotated[int | Auto, read_with(whole(1, 1024), auto=True)]
Name = Annotated[str, read_with(any_name)]
File = Annotated[Path | None, read_with(lambda text: typed_path(text).absolute() if text else None)]
Seconds = Annotated[float, read_with(positive)]
Rate = Annotated[float | None, read_with(positive)]
Version = Annotated[int, read_with(one_of(CONFIG_VERSION, note="a later format needs a later Moesaic"))]
Flag = Annotated[bool, read_with(flag(one_of(True, False)))]
Device = Annotated[str, read_with(one_of("auto", "cpu", "cuda"))]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class TlsConfig(Section):
    certificate: File = None
    key: File = None


class FallbackConfig(Section):
    address: Annotated[str | None, read_with(grpc_address)] = None
    key_file: File = None
    tls: Flag = False
    tls_ca: File = None


class RouterConfig(Section):
    replicas: Annotated[int, read_with(whole(1, 16))] = 1
    host: Name = "127.0.0.1"
    grpc_port: Port = 50051
    http_port: Port = 8000
    max_requests: Count = 2048
    max_prompt_tokens: Count = 1 << 23
    model_name: Annotated[str, read_with(any_name, auto=True)] = "auto"
    ageing_s: Seconds = 10.0
    keys_file: File = None
    allowed_origins: Annotated[tuple[str, ...], read_with(origins)] = ()
    keep_alive_s: Seconds = 120.0
    tls: TlsConfig = TlsConfig()
    fallback: FallbackConfig = FallbackConfig()


class SamplingConfig(Section):
    defaults: Annotated[str, read_with(one_of("checkpoint", "neutral"))] = "checkpoint"
    max_tokens: Annotated[int | None, read_with(whole(1))] = None
    temperature: Annotated[float | None, read_with(between(0, math.inf))] = None
    top_k: Annotated[int | None, read_with(whole(0))] = None
    top_p: Annotated[float | None, read_with(between(0, 1))] = None
    min_p: Annotated[float | None, read_with(between(0, 1))] = None
    repetition_penalty: Annotated[float | None, read_with(between(0.01, 100))] = None
    frequency_penalty: Annotated[float | None, read_with(between(-2, 2))] = None
    presence_penalty: Annotated[float | None, read_with(between(-2, 2))] = None


class ChatConfig(Section):
    special_tokens: Annotated[str, read_with(one_of("text", "control"))] = "text"
    stop_strings: Annotated[str, read_with(one_of("answer", "plain_text"))] = "answer"
    date: Annotated[datetime.date | Auto, read_with(day, auto=True)] = "auto"


class LogConfig(Section):
    level: Annotated[str, read_with(one_of("info", "warning"))] = "info"
    file: File = None


class AttentionConfig(Section):
    workers: Annotated[int | Auto, read_with(whole(1, MAX_WORKERS), auto=True)] = "auto"
    device: Device = "auto"
    threads: Threads = "auto"
    kv_cache: AutoSize = "auto"
    prefix_cache: Flag = True
    max_batch_tokens: Annotated[int | Auto, read_with(whole(1, 65536), auto=True)] = "auto"
    max_running: Count = 256
    cuda_graphs: Flag = True


class ExpertsConfig(Section):
    workers: Annotated[int | Auto, read_with(whole(0, MAX_WORKERS), auto=True)] = "auto"
    device: Device = "auto"
    threads: Threads = "auto"
    merge_calls: Flag = True
    copies: Count = 1
    rebalance_s: Seconds = 60.0
    hbm: AutoSize = "auto"
    dram: AutoSize = "auto"


class RoceConfig(Section):
    cards: Annotated[str, read_with(any_name, auto=True)] = "auto"
    interface: Annotated[str, read_with(any_name, auto=True)] = "auto"
    traffic_class: Annotated[int | Auto, read_with(whole(0, 255), auto=True)] = "auto"


class ExchangeConfig(Section):
    link: Annotated[str, read_with(one_of("auto", "nccl", "gloo", "shm"))] = "auto"
    format: Annotated[str, read_with(one_of("exact", "compact"))] = "exact"
    roce: RoceConfig = RoceConfig()
    micro_batches: Annotated[int | Auto, read_with(whole(1, MAX_MICRO_BATCHES), auto=True)] = "auto"


class ExpertBounds(Section):
    min: Annotated[int | Auto, read_with(whole(1), auto=True)] = "auto"
    max: Count = 4


class AttentionBounds(Section):
    min: Count = 1
    max: Count = 4
    standby: Annotated[int, read_with(whole(0))] = 0
    target_qps: Annotated[float | Auto, read_with(positive, auto=True)] = "auto"


class AutoscaleConfig(Section):
    enabled: Flag = False
    max_queue_s: Seconds = 2.0
    down_after_s: Seconds = 60.0
    attention: AttentionBounds = AttentionBounds()
    experts: ExpertBounds = ExpertBounds()


class Config(Section):
    version: Version = CONFIG_VERSION
    model: Name = DEFAULT_MODEL
    revision: Annotated[str, read_with(any_name, auto=True)] = "auto"
    dtype: Annotated[str, read_with(one_of("auto", "bfloat16", "float32"))] = "auto"
    max_model_len: Annotated[int | Auto, read_with(whole(2), auto=True)] = "auto"
    kernels: Annotated[str, read_with(one_of("auto", "avx512_bf16", "avx512", "avx2", "portable", "reference"))] = (
        "auto"
    )
    cpu_workers_per_node: AutoCount = "auto"
    peer_timeout_s: Seconds = 1.5
    replace_after_s: Seconds = 10.0
    recovery_timeout_s: Seconds = 300.0
    drain_timeout_s: Seconds = 30.0
    stall_timeout_s: Seconds = 300.0
    log: LogConfig = LogConfig()
    router: RouterConfig = RouterConfig()
    sampling: SamplingConfig = SamplingConfig()
    chat: ChatConfig = ChatConfig()
    attention: AttentionConfig = AttentionConfig()
    experts: ExpertsConfig = ExpertsConfig()
    exchange: ExchangeConfig = ExchangeConfig()
    autoscale: AutoscaleConfig = AutoscaleConfig()


class TenantConfig(Section):
    """An entry of the keys file."""

    key: str
    admin: Flag = False
    share: Annotated[float, read_with(positive)] = 1.0
    requests_per_minute: Rate = None
    tokens_per_minute: Rate = None
