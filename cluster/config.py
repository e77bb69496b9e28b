"""The config's keys, defaults and allowed values. docs/configuration.md explains each."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, PlainValidator

from moesaic.cluster.sizes import parse_size

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONFIG_VERSION = 1

# A reader takes a value's text, and raises ValueError with a description of what it expects.
Reader: TypeAlias = Callable[[str], Any]
Auto: TypeAlias = Literal["auto"]
Value = TypeVar("Value")


def settle(value: Value | Auto, auto: Value) -> Value:
    """The value, or `auto` if the config leaves it open."""
    return auto if value == "auto" else value


def _whole(low: int, high: int = 2**31 - 1) -> Reader:
    def read(text: str) -> int:
        if not (text.isascii() and text.replace("_", "").isdigit() and low <= int(text.replace("_", "")) <= high):
            raise ValueError(
                f"a whole number from {low} to {high}" if high < 2**30 else f"a whole number from {low} up"
            )
        return int(text.replace("_", ""))

    return read


def _positive(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError("a number above 0")
    return value


def _one_of(*choices: object, note: str = "") -> Reader:
    by_text = {str(choice).lower(): choice for choice in choices}

    def read(text: str) -> object:
        if text.lower() not in by_text:
            raise ValueError(" or ".join(by_text) + (f" ({note})" if note else ""))
        return by_text[text.lower()]

    return read


def _flag(read: Reader) -> Reader:
    synonyms = {"yes": "true", "on": "true", "1": "true", "no": "false", "off": "false", "0": "false"}
    return lambda text: read(synonyms.get(text.lower(), text))


def _name(text: str) -> str:
    if not text:
        raise ValueError("a name")
    return text


def _address(text: str) -> str | None:
    if text and not re.fullmatch(r"[^\s/]+:\d{1,5}", text):
        raise ValueError("a gRPC address, as HOST:PORT")
    return text or None


def _read(reader: Reader, auto: bool = False) -> PlainValidator:
    """Every value is read from its text, so quoting it, or giving it through --set, changes nothing."""

    def validate(value: object) -> Any:
        if isinstance(value, dict | list):
            raise ValueError("a single value")
        text = str(value).strip()
        if auto and text.lower() == "auto":
            return "auto"
        try:
            return reader(text)
        except ValueError as error:
            raise ValueError(f"auto or {error}" if auto else error) from None

    return PlainValidator(validate)


Count = Annotated[int, _read(_whole(1))]
AutoCount = Annotated[int | Auto, _read(_whole(1), auto=True)]
AutoSize = Annotated[int | Auto, _read(parse_size, auto=True)]
Port = Annotated[int, _read(_whole(0, 65535))]
Threads = Annotated[int | Auto, _read(_whole(1, 1024), auto=True)]
Name = Annotated[str, _read(_name)]
File = Annotated[Path | None, _read(lambda text: Path(text).expanduser().absolute() if text else None)]
Seconds = Annotated[float, _read(_positive)]
Rate = Annotated[float | None, _read(_positive)]
Version = Annotated[int, _read(_one_of(CONFIG_VERSION, note="a later format needs a later Moesaic"))]
Flag = Annotated[bool, _read(_flag(_one_of(True, False)))]
Device = Annotated[str, _read(_one_of("auto", "cpu", "cuda"))]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class TlsConfig(Section):
    certificate: File = None
    key: File = None


class FallbackConfig(Section):
    address: Annotated[str | None, _read(_address)] = None
    key_file: File = None
    tls: Flag = False
    tls_ca: File = None


class RouterConfig(Section):
    replicas: Annotated[int, _read(_whole(1, 16))] = 1
    host: Name = "127.0.0.1"
    grpc_port: Port = 50051
    http_port: Port = 8000
    max_requests: Count = 2048
    model_name: Annotated[str, _read(_name, auto=True)] = "auto"
    ageing_s: Seconds = 10.0
    keys_file: File = None
    tls: TlsConfig = TlsConfig()
    fallback: FallbackConfig = FallbackConfig()


class LogConfig(Section):
    level: Annotated[str, _read(_one_of("info", "warning"))] = "info"
    file: File = None


class AttentionConfig(Section):
    workers: Annotated[int | Auto, _read(_whole(1, 1024), auto=True)] = "auto"
    device: Device = "auto"
    threads: Threads = "auto"
    kv_cache: AutoSize = "auto"
    prefix_cache: Flag = True
    max_batch_tokens: Annotated[int | Auto, _read(_whole(1, 65536), auto=True)] = "auto"
    max_running: Count = 256
    cuda_graphs: Flag = True


class ExpertsConfig(Section):
    workers: Annotated[int | Auto, _read(_whole(0, 1024), auto=True)] = "auto"
    device: Device = "auto"
    threads: Threads = "auto"
    merge_calls: Flag = True
    copies: Count = 1
    rebalance_s: Seconds = 60.0
    hbm: AutoSize = "auto"
    dram: AutoSize = "auto"


class RoceConfig(Section):
    cards: Annotated[str, _read(_name, auto=True)] = "auto"
    interface: Annotated[str, _read(_name, auto=True)] = "auto"
    traffic_class: Annotated[int | Auto, _read(_whole(0, 255), auto=True)] = "auto"


class ExchangeConfig(Section):
    link: Annotated[str, _read(_one_of("auto", "nccl", "gloo", "shm"))] = "auto"
    format: Annotated[str, _read(_one_of("exact", "compact"))] = "exact"
    roce: RoceConfig = RoceConfig()
    micro_batches: Annotated[int | Auto, _read(_whole(1, 4), auto=True)] = "auto"


class ExpertBounds(Section):
    min: Count = 1
    max: Count = 4


class AttentionBounds(ExpertBounds):
    standby: Annotated[int, _read(_whole(0))] = 0
    target_qps: Annotated[float | Auto, _read(_positive, auto=True)] = "auto"


class AutoscaleConfig(Section):
    enabled: Flag = False
    max_queue_s: Seconds = 2.0
    down_after_s: Seconds = 60.0
    attention: AttentionBounds = AttentionBounds()
    experts: ExpertBounds = ExpertBounds()


class Config(Section):
    version: Version = CONFIG_VERSION
    model: Name = DEFAULT_MODEL
    dtype: Annotated[str, _read(_one_of("auto", "bfloat16", "float32"))] = "auto"
    max_model_len: Annotated[int | Auto, _read(_whole(2), auto=True)] = "auto"
    kernels: Annotated[str, _read(_one_of("auto", "avx512_bf16", "avx512", "avx2", "portable", "reference"))] = "auto"
    peer_timeout_s: Seconds = 1.5
    replace_after_s: Seconds = 10.0
    recovery_timeout_s: Seconds = 300.0
    drain_timeout_s: Seconds = 30.0
    log: LogConfig = LogConfig()
    router: RouterConfig = RouterConfig()
    attention: AttentionConfig = AttentionConfig()
    experts: ExpertsConfig = ExpertsConfig()
    exchange: ExchangeConfig = ExchangeConfig()
    autoscale: AutoscaleConfig = AutoscaleConfig()


class TenantConfig(Section):
    """An entry of the keys file."""

    key: str
    admin: Flag = False
    share: Annotated[float, _read(_positive)] = 1.0
    requests_per_minute: Rate = None
    tokens_per_minute: Rate = None
