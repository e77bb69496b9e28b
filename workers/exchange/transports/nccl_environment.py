"""NCCL's settings, which it takes from the environment, and its log."""

import logging
import os
import re
import socket
import threading

import psutil

from moesaic.protos.contracts.settings import RoceSettings
from moesaic.protos.process.logs import log_warning

logger = logging.getLogger(__name__)

_REQUIRED = {"NCCL_COMM_BLOCKING": "0"}  # it overrides a communicator's own setting
_DEFAULTS = {
    "NCCL_RAS_ENABLE": "0",  # one more listening port, for a service that we do not use
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",  # links whose streams share a hardware queue can block each other
}
_ROUTE = re.compile(rb" via (P2P\S*|SHM\S*|NET/\S+)")
_WARNING = re.compile(rb"NCCL WARN (.*)")

_log: int | None = None
_reported_bytes = 0
_reporting = threading.Lock()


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


def log_size() -> int:
    return 0 if _log is None else os.fstat(_log).st_size


def read_log(start: int) -> bytes:
    """What NCCL has logged since its log had that size."""
    return b"" if _log is None else os.pread(_log, log_size() - start, start)


def report_warnings() -> None:
    """Copy NCCL's new warnings to the worker's log, since nobody else reads NCCL's."""
    global _reported_bytes
    with _reporting:
        unread = read_log(_reported_bytes)
        whole_lines = unread[: unread.rfind(b"\n") + 1]
        _reported_bytes += len(whole_lines)
    for warning in dict.fromkeys(_WARNING.findall(whole_lines)):
        log_warning(logger, "NCCL warning", text=warning.decode(errors="replace"))


def describe_route(log: bytes) -> str:
    """The route in NCCL's words: P2P is NVLink or PCIe, NET/IB is RoCE or InfiniBand, and NET/Socket is TCP."""
    routes = sorted({route.decode() for route in _ROUTE.findall(log)})
    return f"nccl via {', '.join(routes)}" if routes else "nccl"
