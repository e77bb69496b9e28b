"""Hardware from a GPU's name, from a YAML file, or from measuring this machine."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import ValidationError

from moesaic.cluster.config.schema import Count, Section, Size, Version
from moesaic.cluster.config.value_types import positive, read_with, whole
from moesaic.cluster.config.yaml_files import read_yaml
from moesaic.cluster.planning.hardware import Device, Hardware
from moesaic.cluster.user_io.paths import typed_path
from moesaic.protos.errors import ConfigError
from moesaic.protos.suggestions import did_you_mean

# Assumed, since no GPU has been measured: the shares of a data sheet's peaks that kernels reach, and fixed costs.
_OF_BANDWIDTH, _OF_FLOPS, _OF_FLOPS_IN_ATTENTION = 0.75, 0.55, 0.3
_GPU_LAYER_S, _GPU_MESSAGE_S = 50e-6, 100e-6
_CORE_PRICE = 0.04


class Sheet(NamedTuple):
    """A maker's figures, and a price that is only typical."""

    memory_gb: float
    bytes_per_s: float
    flops_per_s: float  # dense bfloat16
    link_bytes_per_s: float  # one way
    network_bytes_per_s: float  # that usually comes with each
    price: float


GPUS = {
    "A10G": Sheet(24, 0.6e12, 70e12, 25e9, 3e9, 1.0),
    "A100": Sheet(80, 2.0e12, 312e12, 300e9, 25e9, 2.0),
    "A100-40GB": Sheet(40, 1.55e12, 312e12, 300e9, 12e9, 1.5),
    "H100": Sheet(80, 3.35e12, 989e12, 450e9, 50e9, 3.0),
    "H200": Sheet(141, 4.8e12, 989e12, 450e9, 50e9, 4.0),
    "H800": Sheet(80, 3.35e12, 989e12, 200e9, 50e9, 2.0),
    "L4": Sheet(24, 0.3e12, 121e12, 25e9, 3e9, 0.8),
    "L40S": Sheet(48, 0.864e12, 362e12, 25e9, 3e9, 1.5),
    "RTX4090": Sheet(24, 1.0e12, 165e12, 25e9, 1e9, 0.5),
}


def _rate(text: str) -> float:
    if not (match := re.fullmatch(r"([\d.]+)\s*([kmgtKMGT])(i?)(B|b|bit|[Bb]yte|(?i:flop))(?:/s|ps|[sS])", text)):
        raise ValueError("a rate such as 3.2GB/s, 400Gbit/s or 900TFLOP/s")
    number, prefix, binary, unit = match.groups()
    scale = (1024.0 if binary else 1000.0) ** ("kmgt".index(prefix.lower()) + 1)
    return float(positive(number) * scale / (8 if unit in ("b", "bit") else 1))


def _price(text: str) -> float:
    return 0.0 if text.strip("$0.") == "" else positive(text.removeprefix("$"))


Rate = Annotated[float | None, read_with(_rate)]
Capacity = Size | None


class HardwareFile(Section):
    """docs/planning.md explains each key."""

    version: Version = 1
    nodes: Annotated[int, read_with(whole(1, 1024))] = 1
    price: Annotated[float | None, read_with(_price)] = None
    cores: Count | None = None
    memory: Capacity = None
    memory_rate: Rate = None
    cpu_rate: Rate = None
    disk: Capacity = None
    disk_rate: Rate = None
    network_rate: Rate = None
    gpu: str | None = None
    gpus: Annotated[int | None, read_with(whole(0, 64))] = None
    gpu_memory: Capacity = None
    gpu_memory_rate: Rate = None
    gpu_rate: Rate = None
    gpu_link_rate: Rate = None


def load_hardware(
    name: str, dtype: str, kernels: str, nodes: int | None, gpus: int | None, price: float | None
) -> Hardware:
    """An empty name is this machine. The last three arguments win over a file."""
    given = {key: value for key, value in {"nodes": nodes, "gpus": gpus, "price": price}.items() if value is not None}
    if not name:
        return _this_machine(dtype, kernels, HardwareFile.model_validate(given))
    is_file = typed_path(name).exists() or "/" in name or name.lower().endswith((".yaml", ".yml"))
    described = _read(typed_path(name)) if is_file else HardwareFile(gpu=name)
    return _complete(described.model_copy(update=given), dtype)


def _read(path: Path) -> HardwareFile:
    values = read_yaml(path, "hardware file")
    for key in values.keys() - HardwareFile.model_fields.keys():
        known = HardwareFile.model_fields
        ending = did_you_mean(key, known) or f"; the keys are {', '.join(known)}"
        raise ConfigError(f"{path}: unknown key '{key}'{ending}")
    try:
        described = HardwareFile.model_validate({key: text for key, text in values.items() if text is not None})
    except ValidationError as errors:
        error = errors.errors()[0]
        raise ConfigError(
            f"{path}: {error['loc'][0]} must be {error['ctx']['error']}, not '{error['input']}'"
        ) from None
    if not (described.gpu or described.gpu_memory or (described.cores and described.memory)):
        raise ConfigError(f"{path} must name a gpu, or give cores and memory")
    return described


def _sheet(file: HardwareFile) -> tuple[str, Sheet]:
    words = re.sub(r"(?<=RTX)[ -]", "", (file.gpu or "").upper())
    known = [name for name in GPUS if all(re.search(rf"\b{part}\b", words) for part in name.split("-"))]
    if known:
        return (name := max(known, key=len)), GPUS[name]
    if not (file.gpu_memory and file.gpu_memory_rate and file.gpu_rate):
        raise ConfigError(
            f"the GPU '{file.gpu or ''}' is not one of {', '.join(GPUS)}: describe it in a hardware file, with"
            " gpu_memory, gpu_memory_rate and gpu_rate"
        )
    return file.gpu or "GPU", Sheet(0, 0, 0, 25e9, 3e9, 2.0)


def _complete(file: HardwareFile, dtype: str) -> Hardware:
    """With typical figures for whatever the file leaves out."""
    gpus = file.gpus if file.gpus is not None else int(bool(file.gpu or file.gpu_memory))
    cores = file.cores or 12 * max(gpus, 1)
    flops_per_s = file.cpu_rate or cores * 60e9
    bytes_per_s = file.memory_rate or min(cores * 8e9, 250e9)
    host = Device(file.memory or cores * (8 << 30), bytes_per_s, flops_per_s, flops_per_s / 2, 60e-6, 300e-6)
    hardware = Hardware(f"{cores} cores", "given or typical figures", host, nodes=file.nodes, price=cores * _CORE_PRICE)
    if gpus:
        name, sheet = _sheet(file)
        peak = (file.gpu_rate or sheet.flops_per_s) / (1 if dtype == "bfloat16" else 8)
        gpu = Device(
            file.gpu_memory or int(sheet.memory_gb * 2**30 * 0.95),  # as the driver reports it
            _OF_BANDWIDTH * (file.gpu_memory_rate or sheet.bytes_per_s),
            _OF_FLOPS * peak,
            _OF_FLOPS_IN_ATTENTION * peak,
            _GPU_LAYER_S,
            _GPU_MESSAGE_S,
        )
        hardware = replace(
            hardware,
            name=f"{gpus} x {name}",
            origin="data sheets and assumed efficiencies; no GPU has been measured",
            gpu=gpu,
            gpus=gpus,
            price=gpus * sheet.price,
            gpu_link_bytes_per_s=file.gpu_link_rate or sheet.link_bytes_per_s,
            network_bytes_per_s=gpus * sheet.network_bytes_per_s,
        )
    return replace(
        hardware,
        price=hardware.price if file.price is None else file.price,
        disk_bytes=file.disk or hardware.disk_bytes,
        disk_bytes_per_s=file.disk_rate or hardware.disk_bytes_per_s,
        network_bytes_per_s=file.network_rate or hardware.network_bytes_per_s,
    )


def _this_machine(dtype: str, kernels: str, given: HardwareFile) -> Hardware:
    from moesaic.cluster.planning.microbenchmarks import measure_machine  # imports torch

    machine = measure_machine(dtype, kernels)
    found: dict[str, object] = {
        "cores": machine.cores,
        "disk": machine.disk_bytes,
        "disk_rate": machine.disk_bytes_per_s,
    }
    if machine.gpus:
        found |= {"gpu": machine.gpu, "gpus": given.gpus or machine.gpus, "gpu_memory": machine.gpu_memory_bytes}
    elif given.gpus:
        raise ConfigError("--gpus needs --hardware to name a GPU, since this machine has none")
    hardware = _complete(given.model_copy(update=found), dtype)
    origin = hardware.origin if machine.gpus else "microbenchmarks on this machine"
    return replace(hardware, origin=origin, host=machine.host, process_bytes=machine.process_bytes)
