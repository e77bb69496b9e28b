"""NCCL's environment, and the transport's own logic over a simulated communicator."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from moesaic.protos.contracts.settings import RoceSettings
from moesaic.workers.exchange.protocol.wire import LinkError, Wire
from moesaic.workers.exchange.transports import nccl
from moesaic.workers.exchange.transports.nccl_environment import describe_route, nccl_environment
from moesaic.workers.kernels.memory import CPU
from tests.support.clusters import LOOPBACK


def test_nccl_stays_on_the_workers_interface_and_never_kills_it(monkeypatch):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    environment = nccl_environment(LOOPBACK, RoceSettings())
    assert (environment["NCCL_SOCKET_IFNAME"], environment["TORCH_NCCL_ASYNC_ERROR_HANDLING"]) == ("=lo", "0")
    assert not {"NCCL_NET", "NCCL_IB_HCA", "NCCL_IB_TC"} & set(environment)


def test_roce_settings_beat_the_environment_and_forbid_tcp(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "theirs")
    assert nccl_environment(LOOPBACK, RoceSettings())["NCCL_SOCKET_IFNAME"] == "theirs"
    environment = nccl_environment(LOOPBACK, RoceSettings("mlx5_0,mlx5_1", "bond0", 0))
    names = ("NCCL_IB_HCA", "NCCL_SOCKET_IFNAME", "NCCL_IB_TC", "NCCL_NET")
    assert [environment[name] for name in names] == ["mlx5_0,mlx5_1", "bond0", "0", "IB"]


def test_the_route_is_read_from_nccls_log():
    line = b"h:1:2 [0] NCCL INFO Channel 0%d/1 : 0[0] -> 1[1] [send] via NET/IB/0/GDRDMA\n"
    assert describe_route(line % 0 + line % 1) == "nccl via NET/IB/0/GDRDMA"
    assert describe_route(b"") == "nccl"


class Communicator:
    """As with NCCL, a transfer that has no partner ends only by an abort, and then as if it had succeeded."""

    def __init__(self):
        self.has_partner, self.aborted = True, threading.Event()
        self.send = self.recv = lambda *_: SimpleNamespace(wait=lambda: self.has_partner or self.aborted.wait())
        self.abort = self.aborted.set


def test_a_transfer_that_misses_its_deadline_is_aborted_and_never_passes_for_whole(monkeypatch):
    communicators = [Communicator(), Communicator()]
    monkeypatch.setattr(nccl, "_new_group", lambda store, rank: communicators[rank])
    with socket.create_server((LOOPBACK, 0)) as server, ThreadPoolExecutor() as threads:
        wires = [Wire(end, 10) for end in (socket.create_connection(server.getsockname()), server.accept()[0])]
        stuck, idle = threads.map(lambda rank: nccl.NcclTransport(wires[rank], rank, 0.2, CPU), (0, 1))
    communicators[0].has_partner = False
    with pytest.raises(LinkError, match="aborted"):
        stuck.receive(torch.empty(1)).wait()
    with pytest.raises(LinkError, match="aborted"):
        stuck.send(torch.empty(1))
    assert not communicators[1].aborted.is_set()
    idle.abort()
    for wire in wires:
        wire.close()
