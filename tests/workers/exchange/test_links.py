"""The link protocol and the remote seam, over real sockets, shared memory and gloo."""

import dataclasses
import gc
import os
import signal
import socket
import threading
import time
from pathlib import Path

import psutil
import pytest

from moesaic.protos.errors import UnavailableError
from moesaic.workers.exchange import handshake
from moesaic.workers.exchange.transports.gloo import GlooTransport
from moesaic.workers.exchange.transports.interface import CALLER
from tests.support.clusters import wait_for
from tests.workers.doomed import LINKS, simulate
from tests.workers.exchange.linked_experts import MAX_ROWS, Peers, dispatch
from tests.workers.exchange.peer import TERMS, multiply


@pytest.fixture
def peers():
    with Peers() as peers:
        yield peers


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)  # until then it may still answer


@pytest.fixture(params=LINKS)
def any_peers(request, monkeypatch):
    simulate(request.param, monkeypatch.setattr)
    with Peers(LINKS[request.param]) as peers:
        yield peers


def test_four_dispatches_can_be_in_flight_and_combined_in_any_order(any_peers):
    experts = any_peers.experts(any_peers.thread(), any_peers.thread(), any_peers.thread())
    for _ in range(20):
        first, second = dispatch(experts, [[0, 1], [3, 0], [2, 1]]), dispatch(experts, [[1, 3]] * 70)
        third, fourth = dispatch(experts, [[2, 0]] * 9), dispatch(experts, [[0, 3]])
        for check in (second, fourth, first, third):
            check()


@pytest.mark.parametrize("kernels", ["auto", "reference"], ids=["split in C++", "split in Python"])
def test_a_peer_gets_only_its_own_rows_and_no_call_without_any(peers, kernels):
    peers.kernels, seen = kernels, []

    def record(layer, rows, expert_ids, out):
        seen.append(expert_ids.tolist())
        return multiply(layer, rows, expert_ids, out)

    experts = peers.experts(peers.thread(), peers.thread(record))
    dispatch(experts, [[0, 2], [2, 0]])()
    dispatch(experts, [[0, 2], [3, 1], [0, 1]])()
    assert seen == [[[3, 1], [-1, 1]]]


def test_an_idle_or_busy_peer_is_not_declared_dead(any_peers):
    def slow(*arguments):
        time.sleep(1.4)
        return multiply(*arguments)

    experts = any_peers.experts(any_peers.thread(slow, timeout_s=1), timeout_s=1)
    time.sleep(1.4)
    dispatch(experts, [[0, 1]])()
    assert not experts.links[0].failure


@pytest.mark.parametrize(("name", "value"), [("fingerprint", "other"), ("version", "0.0"), ("dtype", "bfloat16")])
def test_a_peer_on_other_terms_is_refused_by_name(peers, name, value):
    with pytest.raises(UnavailableError, match=f"{name} is .*, but the attention worker's is {value}"):
        peers.experts(peers.thread(), terms=dataclasses.replace(TERMS, **{name: value}))


def test_a_caller_without_the_secret_is_refused_and_learns_nothing_of_the_terms(any_peers):
    with pytest.raises(UnavailableError, match="do not have the same secret"):
        any_peers.experts(any_peers.thread(), secret="a guess", terms=dataclasses.replace(TERMS, fingerprint="other"))


def test_a_callee_without_the_secret_gets_no_rows(peers, monkeypatch):
    check = handshake._check_proof
    monkeypatch.setattr(handshake, "_check_proof", lambda *given: given[2] == CALLER or check(*given))
    with pytest.raises(UnavailableError, match="do not have the same secret"):
        peers.experts(peers.thread(), secret="the real one")


def test_one_step_can_use_links_of_every_kind(peers):
    addresses = []
    for kind in ("tcp", "gloo", "shm"):
        peers.transports = (kind,)
        addresses.append(peers.thread())
    peers.transports = ("shm", "tcp", "gloo")
    experts = peers.experts(*addresses)
    assert [link.description for link in experts.links] == ["tcp", "gloo", "shm"]
    assert not experts.is_recordable
    for check in [dispatch(experts, [[0, 1], [3, 2], [2, 1]] * rows) for rows in (300, 1)]:
        check()


def test_a_stray_connection_disturbs_no_link(peers):
    address = peers.thread()
    experts = peers.experts(address)
    with socket.create_connection(address) as stray:
        stray.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
        assert b"does not speak the link protocol" in stray.recv(1000)
    dispatch(experts, [[0, 1]])()


def test_a_failed_call_reports_its_cause(any_peers):
    with pytest.raises(UnavailableError, match=r"expert-0 was lost: .*by zero"):
        dispatch(any_peers.experts(any_peers.thread(lambda *_: 1 // 0)), [[0, 1]])()


def test_ends_with_no_transport_in_common_say_so(peers):
    address, peers.transports = peers.thread(), ("nccl",)
    with pytest.raises(UnavailableError, match=r"no transport suits both ends: \['nccl'\] and \['gloo'\]"):
        peers.experts(address)


def test_a_peer_killed_in_mid_payload_is_noticed_without_the_timeout(peers, monkeypatch):
    process, address = peers.process(timeout_s=600)  # longer than the test may take
    experts, receive = peers.experts(address, peers.thread(timeout_s=600), timeout_s=600), GlooTransport.receive

    def receive_and_kill(transport, payload):
        if threading.current_thread().name != "link expert-0":
            return receive(transport, payload)
        payload[0, 0] = payload[-1, -1] = 0
        transfer = receive(transport, payload)
        while not payload[0, 0]:
            pass
        freeze(process)
        time.sleep(0.1)  # for what the sockets hold
        process.send_signal(signal.SIGCONT if payload[-1, -1] else signal.SIGKILL)  # it may have outrun this thread
        return transfer

    monkeypatch.setattr(GlooTransport, "receive", receive_and_kill)
    with pytest.raises(UnavailableError, match="expert-0 was lost"):
        [dispatch(experts, [[0, 1]] * MAX_ROWS)() for _ in range(20)]
    experts.apply_changes()
    dispatch(experts, [[0, 1]] * MAX_ROWS)()


@pytest.mark.parametrize("transport", ["shm", "tcp", "gloo"])
def test_a_frozen_peer_is_retired_and_other_links_live_on(peers, transport):
    peers.transports = (transport,)
    process, address = peers.process(timeout_s=1)
    experts = peers.experts(address, peers.thread(timeout_s=1), timeout_s=1)
    freeze(process)
    with pytest.raises(UnavailableError, match="expert-0 was lost: it was silent for 1 s"):
        dispatch(experts, [[0, 1]])()
    experts.apply_changes()
    check = dispatch(experts, [[0, 1]])  # all to the other peer
    process.send_signal(signal.SIGCONT)  # and it answers the old call, into buffers that are retired
    wait_for(lambda: len(experts._link_set.links()) == 2)
    check()
    experts.apply_changes()
    assert len(experts.links) == 2
    dispatch(experts, [[0, 1]])()


def test_shm_is_chosen_on_one_host_only(peers, monkeypatch):
    peers.transports = ("shm", "tcp", "gloo")
    address = peers.thread()
    assert peers.experts(address).links[0].description == "shm"
    monkeypatch.setattr(handshake, "host_identity", threading.get_ident)  # which differs between the two ends
    assert peers.experts(address).links[0].description == "tcp"
    peers.transports = ("shm",)
    with pytest.raises(UnavailableError, match="on different hosts"):
        peers.experts(address)


def test_a_killed_shm_peer_is_noticed_at_once_and_its_memory_has_no_name(peers):
    peers.transports = ("shm",)
    process, address = peers.process(timeout_s=600)
    experts = peers.experts(address, timeout_s=600)
    dispatch(experts, [[0, 1]])()
    assert "/memfd:moesaic-link (deleted)" in Path(f"/proc/{process.pid}/maps").read_text()
    freeze(process)
    check = dispatch(experts, [[0, 1]])
    process.kill()
    with pytest.raises(UnavailableError, match="expert-0 was lost"):
        check()


@pytest.mark.parametrize("transport", ["shm", "tcp", "gloo"])
def test_closed_links_leave_no_thread_or_descriptor(transport):
    def use():
        with Peers(transport) as peers:
            dispatch(peers.experts(peers.thread()), [[0, 1]])()

    def held():
        gc.collect()
        return (
            psutil.Process(os.getpid()).num_fds(),
            psutil.Process(os.getpid()).num_threads(),
            threading.active_count(),
        )

    use()
    before = held()
    for _ in range(5):
        use()
    wait_for(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
