"""Describing the hardware for a plan, from a GPU's name, from a YAML file, or by measuring this machine."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, ValidationError

from moesaic.cluster.config.schema import Count
from moesaic.cluster.config.sections import Integer, Number, Positive, Section, Size, Version, explain, from_text
from moesaic.cluster.config.yaml_files import read_yaml
from moesaic.cluster.planning.hardware.constants import KERNEL_SHARES, Constants
from moesaic.cluster.planning.hardware.devices import HOPPER, MAX_NODES, Hardware
from moesaic.cluster.user_io.text_files import typed_path
from moesaic.protos.errors import ConfigError
from moesaic.protos.wording import counted

_GPU_ORIGIN = "data sheets, counted instructions and assumed costs; no GPU has been measured"
_CORE_PRICE = 0.04  # in dollars an hour


class DataSheet(NamedTuple):
    """The figures that a GPU's maker publishes, and a typical price."""

    memory_gb: float
    bytes_per_s: float
    flops_per_s: float  # for dense bfloat16 matrices
    link_bytes_per_s: float  # between two GPUs, in one direction
    network_bytes_per_s: float  # what a machine usually has for each of its GPUs
    price: float  # in dollars an hour
    capability: tuple[int, int] | None = None


GPUS = {
    "A10G": DataSheet(24, 0.6e12, 70e12, 25e9, 3e9, 1.0, (8, 6)),
    "A100": DataSheet(80, 2.0e12, 312e12, 300e9, 25e9, 2.0, (8, 0)),
    "A100-40GB": DataSheet(40, 1.55e12, 312e12, 300e9, 12e9, 1.5, (8, 0)),
    "H100": DataSheet(80, 3.35e12, 989e12, 450e9, 50e9, 3.0, (9, 0)),
    "H200": DataSheet(141, 4.8e12, 989e12, 450e9, 50e9, 4.0, (9, 0)),
    "H800": DataSheet(80, 3.35e12, 989e12, 200e9, 50e9, 2.0, (9, 0)),
    "L4": DataSheet(24, 0.3e12, 121e12, 25e9, 3e9, 0.8, (8, 9)),
    "L40S": DataSheet(48, 0.864e12, 362e12, 25e9, 3e9, 1.5, (8, 9)),
    "RTX4090": DataSheet(24, 1.0e12, 165e12, 25e9, 1e9, 0.5, (8, 9)),
}
_UNLISTED = DataSheet(0, 0, 0, 25e9, 3e9, 2.0)


def _parse_rate(text: str) -> float:
    """Return bytes or floating-point operations a second."""
    match = re.fullmatch(r"([\d.]+)\s*([kmgtKMGT])(i?)(B|b|bit|[Bb]yte|(?i:flop))(?:/s|ps|[sS])", text)
    if not match:
        raise ValueError("not a rate")
    number, prefix, binary, unit = match.groups()
    scale = (1024.0 if binary else 1000.0) ** ("kmgt".index(prefix.lower()) + 1)
    return float(float(number) * scale / (8 if unit in ("b", "bit") else 1))


def _parse_price(text: str) -> float:
    return 0.0 if text.strip("$0.") == "" else float(text.removeprefix("$"))


Rate = Annotated[Positive, Field(description="a rate such as 3.2GB/s, 400Gbit/s or 900TFLOP/s"), from_text(_parse_rate)]
Price = Annotated[Number, Field(ge=0), from_text(_parse_price)]


class HardwareFile(Section):
    """The contents of a hardware file, which describes one kind of machine. docs/planning.md explains each key."""

    version: Version = 1
    nodes: Annotated[Integer, Field(ge=1, le=MAX_NODES)] = 1
    price: Price | None = None
    cores: Count | None = None
    numa_nodes: Annotated[Integer, Field(ge=1, le=64)] = 1
    memory: Size | None = None
    memory_rate: Rate | None = None
    cpu_rate: Rate | None = None
    disk: Size | None = None
    disk_rate: Rate | None = None
    network_rate: Rate | None = None
    gpu: str | None = None
    gpus: Annotated[Integer, Field(ge=0, le=64)] | None = None
    gpu_memory: Size | None = None
    gpu_memory_rate: Rate | None = None
    gpu_rate: Rate | None = None
    gpu_link_rate: Rate | None = None


def load_hardware(
    name: str, dtype: str, kernels: str, nodes: int | None, gpus: int | None, price: float | None
) -> Hardware:
    """`name` is a GPU, a file, or empty for this machine. The last three arguments override what a file says."""
    flags = {key: value for key, value in {"nodes": nodes, "gpus": gpus, "price": price}.items() if value is not None}
    _validate(flags, "--")
    if not name:
        return _this_machine(dtype, kernels, flags)
    is_file = typed_path(name).exists() or "/" in name or name.lower().endswith((".yaml", ".yml"))
    described = _read(typed_path(name)) if is_file else HardwareFile(gpu=name)
    return _fill_in(described.model_copy(update=flags))


def _read(path: Path) -> HardwareFile:
    described = _validate(read_yaml(path, "hardware file"), f"{path}: ")
    if not (described.gpu or described.gpu_memory or (described.cores and described.memory)):
        raise ConfigError(f"{path} must name a gpu, or give cores and memory")
    return described


def _validate(values: dict[str, Any], message_prefix: str) -> HardwareFile:
    try:
        return HardwareFile.model_validate(values)
    except ValidationError as errors:
        keys = HardwareFile.model_fields
        raise ConfigError(message_prefix + explain(errors, keys, "key", f"the keys are {', '.join(keys)}")) from None


def _find_data_sheet(file: HardwareFile) -> tuple[str, DataSheet]:
    words = re.sub(r"(?<=RTX)[ -]", "", (file.gpu or "").upper())
    known = [name for name in GPUS if all(re.search(rf"\b{part}\b", words) for part in name.split("-"))]
    if known:
        name = max(known, key=len)
        return name, GPUS[name]
    if not (file.gpu_memory and file.gpu_memory_rate and file.gpu_rate):
        raise ConfigError(
            f"the GPU '{file.gpu or ''}' is not one of {', '.join(GPUS)}: describe it in a hardware file, with"
            " gpu_memory, gpu_memory_rate and gpu_rate"
        )
    return file.gpu or "GPU", _UNLISTED


def _fill_in(file: HardwareFile) -> Hardware:
    """Use typical figures for whatever the file leaves out."""
    gpus = file.gpus
    if gpus is None:
        gpus = 1 if file.gpu or file.gpu_memory else 0
    cores = file.cores or 12 * max(gpus, 1)
    name, sheet = _find_data_sheet(file) if gpus else ("", _UNLISTED)
    in_numa_nodes = f" in {file.numa_nodes} NUMA nodes" if file.numa_nodes > 1 else ""
    return Hardware(
        name=f"{gpus} x {name}" if gpus else counted(cores, "core") + in_numa_nodes,
        origin=_GPU_ORIGIN if gpus else "given or typical figures",
        nodes=file.nodes,
        gpus=gpus,
        gpu_capability=sheet.capability,
        host_memory_bytes=file.memory or cores * (8 << 30),
        disk_bytes=file.disk or 2 << 40,
        card_bytes_per_s=math.inf if file.network_rate else sheet.network_bytes_per_s,
        constants=_constants(file, sheet, cores, gpus),
        numa_nodes=file.numa_nodes,
    )


def _constants(file: HardwareFile, sheet: DataSheet, cores: int, gpus: int) -> Constants:
    """A file's figures are marked as assumed, since nothing says where they come from."""
    typical = {
        "gpu_rate": sheet.flops_per_s,
        "gpu_memory_rate": sheet.bytes_per_s,
        "gpu_memory": int(sheet.memory_gb * 2**30 * 0.95),  # the driver reports about 95%
        "gpu_link_rate": sheet.link_bytes_per_s,
        "network_rate": max(gpus, 1) * sheet.network_bytes_per_s,
        "cpu_rate": cores * 60e9,
        "memory_rate": min(cores * 8e9, 250e9),
        "disk_rate": 3e9,
        "price": gpus * sheet.price if gpus else cores * _CORE_PRICE,
    }
    assumed = {name: getattr(file, name) for name in typical if getattr(file, name) is not None}
    assumed["cpu_attention_rate"] = (typical | assumed)["cpu_rate"] / 2
    assumed["cpu_recurrence_rate"] = (typical | assumed)["cpu_rate"] / 4
    if sheet is _UNLISTED:
        assumed = typical | assumed
    if sheet.capability != HOPPER:
        assumed |= {name: share.value for name, share in KERNEL_SHARES.items()}
    return Constants().changed(typical).changed(assumed, "assumed")


def _this_machine(dtype: str, kernels: str, flags: dict[str, Any]) -> Hardware:
    from moesaic.cluster.planning.hardware.microbenchmarks import describe_machine, measure_host  # imports torch

    found = describe_machine()  # first, since measuring may bind this process
    memory_bytes, measured = measure_host(dtype, kernels)
    if "gpus" in flags and "gpu" not in found:
        raise ConfigError("--gpus needs --hardware to name a GPU, since this machine has none")
    hardware = _fill_in(HardwareFile().model_copy(update=found | flags))
    origin = hardware.origin if hardware.gpus else "microbenchmarks on this machine"
    measured |= {name: found[name] for name in ("disk_rate", "gpu_memory") if found.get(name)}
    # Python drives `nccl` with the protocol of `gloo`.
    constants = hardware.constants.changed(measured, "measured").changed({"nccl_call_s": measured["gloo_call_s"]})
    return replace(hardware, origin=origin, host_memory_bytes=memory_bytes, constants=constants)
