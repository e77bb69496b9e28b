"""NCCL's settings, which it and torch take from the environment, and what its log says of a link's route."""

import os
import re
import socket

import psutil

from moesaic.protos.contracts.settings import RoceSettings

SETUP_TIMEOUT_S = 60

_REQUIRED = {
    # Otherwise torch kills a healthy process when its peer fails. Links keep their own deadlines, and abort.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # These two poll the store, which here is the link's own socket.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",  # otherwise, after an error, torch holds the group for a minute
}
_DEFAULTS = {
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(SETUP_TIMEOUT_S),
    "NCCL_RAS_ENABLE": "0",  # one more listening port, for a service that we do not use
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",  # links whose streams share a hardware queue can block each other
}
_ROUTE = re.compile(rb" via (P2P\S*|SHM\S*|NET/\S+)")

_log: int | None = None


def nccl_environment(host: str, roce: RoceSettings) -> dict[str, str]:
    """The variables to set. The config overrides the process's environment, which overrides our defaults."""
    defaults = dict(_DEFAULTS)
    required = dict(_REQUIRED)
    for name, addresses in psutil.net_if_addrs().items():
        if any(a.address == host for a in addresses if a.family in (socket.AF_INET, socket.AF_INET6)):
            defaults["NCCL_SOCKET_IFNAME"] = f"={name}"  # without the sign it would be a prefix
    if roce.interface:
        required["NCCL_SOCKET_IFNAME"] = roce.interface
    if roce.cards:  # with NCCL_NET, a card that fails is an error, and not a silent fall-back to TCP
        required |= {"NCCL_IB_HCA": roce.cards, "NCCL_NET": "IB"}
    if roce.traffic_class is not None:
        required["NCCL_IB_TC"] = str(roce.traffic_class)
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | required


def prepare_nccl(host: str, roce: RoceSettings) -> None:
    """Call it before the process first uses CUDA. An operator who has set NCCL_DEBUG keeps the log."""
    global _log
    os.environ.update(nccl_environment(host, roce))
    if "NCCL_DEBUG" not in os.environ:
        _log = os.memfd_create("nccl-log")
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=f"/proc/{os.getpid()}/fd/{_log}")


def read_log() -> bytes:
    """What NCCL has logged since the last call."""
    return b"" if _log is None else os.read(_log, 1 << 24)


def describe_route(log: bytes) -> str:
    """The route in NCCL's words: P2P is NVLink or PCIe, NET/IB is RoCE or InfiniBand, and NET/Socket is TCP."""
    routes = sorted({route.decode() for route in _ROUTE.findall(log)})
    return f"nccl via {', '.join(routes)}" if routes else "nccl"
