"""NCCL's environment, and the transport's own logic over a simulated communicator."""

import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from moesaic.protos.contracts.settings import RoceSettings
from moesaic.workers.exchange.protocol.wire import LinkError, Wire
from moesaic.workers.exchange.transports import nccl
from moesaic.workers.exchange.transports import nccl_environment as environment_module
from moesaic.workers.exchange.transports.nccl_environment import describe_route, nccl_environment
from moesaic.workers.kernels.memory import CPU
from tests.support.clusters import LOOPBACK, wait_for


def test_nccl_stays_on_the_workers_interface_and_never_blocks(monkeypatch):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "1")
    environment = nccl_environment(LOOPBACK, RoceSettings())
    assert (environment["NCCL_SOCKET_IFNAME"], environment["NCCL_COMM_BLOCKING"]) == ("=lo", "0")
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

    def __init__(self, takes_s):
        self.takes_s, self.aborted = takes_s, threading.Event()
        self.send = self.recv = lambda *_: SimpleNamespace(wait=lambda: self.aborted.wait(self.takes_s))
        self.abort = self.aborted.set


class Ends:
    """Two wires, and by rank the communicators that were made over them."""

    def __init__(self, wires):
        self.wires, self.communicators, self.takes_s, self.transports = wires, ([], []), 0, []

    def new_group(self, store, rank):
        self.communicators[rank].append(Communicator(self.takes_s))
        return self.communicators[rank][-1]

    def open(self, rank):
        self.transports.append(transport := nccl.NcclTransport(self.wires[rank], rank, 0.2, CPU))
        return transport

    def link(self):
        with ThreadPoolExecutor() as threads:
            return list(threads.map(self.open, (0, 1)))


@pytest.fixture
def ends(monkeypatch):
    with socket.create_server((LOOPBACK, 0)) as server:
        ends = Ends([Wire(end, 10) for end in (socket.create_connection(server.getsockname()), server.accept()[0])])
    monkeypatch.setattr(nccl, "_new_group", ends.new_group)
    yield ends
    for transport in ends.transports:
        transport.abort()
    for wire in ends.wires:
        wire.close()


def test_a_transfer_that_misses_its_deadline_is_aborted_and_never_passes_for_whole(ends):
    stuck, _ = ends.link()
    ends.communicators[0][1].takes_s = None
    with pytest.raises(LinkError, match="aborted"):
        stuck.receive(torch.empty(1)).wait()
    with pytest.raises(LinkError, match="aborted"):
        stuck.send(torch.empty(1))
    wait_for(lambda: all(own.aborted.is_set() for own in ends.communicators[0]))
    assert not any(own.aborted.is_set() for own in ends.communicators[1])


def test_a_large_transfer_gets_more_time(ends):
    caller, _ = ends.link()
    ends.communicators[0][0].takes_s = 1
    caller.send(torch.empty(1 << 30, device="meta")).wait()
    with pytest.raises(LinkError, match="aborted"):
        caller.send(torch.empty(1)).wait()


def test_neither_communicator_waits_for_the_other_to_be_aborted(ends):
    caller, _ = ends.link()
    both, ended = threading.Barrier(2), []
    for communicator in ends.communicators[0]:
        communicator.abort = lambda: ended.append(both.wait(5))
    caller.abort()
    assert len(ended) == 2


def test_a_peer_that_dies_during_set_up_is_noticed_without_the_timeout(ends):
    ends.takes_s = None
    started_s = time.monotonic()
    with ThreadPoolExecutor() as threads:
        opening = threads.submit(ends.open, 0)
        wait_for(lambda: ends.communicators[0])
        ends.wires[1].hang_up()
        assert isinstance(opening.exception(), LinkError)
    assert time.monotonic() - started_s < 10


@pytest.mark.parametrize("waits_in", ["NCCL", "the rendezvous"])
def test_a_peer_that_freezes_during_set_up_is_noticed_by_its_silence(ends, waits_in):
    ends.takes_s = None if waits_in == "NCCL" else 0
    with pytest.raises(LinkError, match=r"silent for 0\.2 s while the link was set up"):
        ends.open(0)
    assert ends.communicators[0][0].aborted.is_set()


def test_a_set_up_may_take_longer_than_the_timeout_while_both_ends_are_alive(ends):
    ends.takes_s = 0.6
    ends.link()
    assert not any(own.aborted.is_set() for communicators in ends.communicators for own in communicators)


def test_nccls_warnings_reach_the_log_once_and_do_not_hide_the_route(ends, monkeypatch, tmp_path, caplog):
    with (tmp_path / "log").open("w+b") as log:
        monkeypatch.setattr(environment_module, "_log", log.fileno())
        monkeypatch.setattr(environment_module, "_reported_bytes", 0)
        transports = ends.link()
        os.write(log.fileno(), b"NCCL INFO 0 -> 1 via P2P/CUMEM\n\nh:1:2 [0] net_ib.cc:9 NCCL WARN port down\n")
        os.write(log.fileno(), b"\nh:1:2 [0] proxy.cc:9 NCCL WARN half a")
        wait_for(lambda: caplog.records)
        os.write(log.fileno(), b" line\n")
        wait_for(lambda: len(caplog.records) > 1)
        for transport in transports:
            transport.abort()
        assert [record.fields["text"] for record in caplog.records] == ["port down", "half a line"]
        assert describe_route(environment_module.read_log(0)) == "nccl via P2P/CUMEM"
        monkeypatch.undo()
