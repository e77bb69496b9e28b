"""What only a GPU's links do, over a simulated communicator."""

import contextlib
import gc
import queue
import socket
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch

from moesaic.cluster.policies.expert_placement import even_loads, place_experts
from moesaic.protos.errors import UnavailableError
from moesaic.protos.process.network import Address
from moesaic.workers.attention.execution.step_retry import FailoverRunner
from moesaic.workers.exchange.link_server import LinkServer
from moesaic.workers.exchange.protocol import buffers
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.exchange.protocol.wire import Kind, Wire
from moesaic.workers.exchange.remote_experts import RemoteExperts
from moesaic.workers.exchange.transports import nccl
from moesaic.workers.exchange.transports.interface import CALLEE, CALLER
from moesaic.workers.kernel_choice import load_kernels
from tests.support.clusters import LOOPBACK, wait_for
from tests.workers.exchange.linked_experts import Peers, dispatch
from tests.workers.exchange.peer import TERMS, multiply

RUBBISH = 1


class Communicator:
    """As in NCCL, a send that is aborted ends well at both ends, and its receiver gets none of its bytes."""

    def __init__(self, store, rank, network):
        if rank == CALLER:
            network.queues.append([queue.SimpleQueue(), queue.SimpleQueue()])
            store.set("link", str(len(network.queues) - 1).encode())
        self._queues, self._rank, self._network = network.queues[int(store.get("link"))], rank, network
        self._aborted = threading.Event()
        self._is_sender = None

    def send(self, payloads, peer, tag):
        self._keep_direction(is_sender=True)
        if self._network.stuck_rank == self._rank:
            self._queues[peer].put(None)
            return SimpleNamespace(wait=self._aborted.wait)
        sent = payloads[0].clone()

        def wait():
            self._network.in_flight(self._rank)
            self._queues[peer].put(sent)

        return SimpleNamespace(wait=wait)

    def recv(self, payloads, peer, tag):
        self._keep_direction(is_sender=False)

        def wait():
            sent = self._queues[self._rank].get()
            if self._aborted.is_set():
                self._queues[self._rank].put(None)  # for the next receive
            self._network.before_write(self._rank)
            payloads[0].view(torch.int32).fill_(RUBBISH) if sent is None else payloads[0].copy_(sent)

        return SimpleNamespace(wait=wait)

    def abort(self):
        self._aborted.set()
        self._queues[self._rank].put(None)

    def _keep_direction(self, is_sender):
        """NCCL runs a communicator's transfers in turn, so one that served both directions could not overlap them."""
        assert self._is_sender in (None, is_sender)
        self._is_sender = is_sender


class Gpus(Peers):
    def __init__(self, monkeypatch):
        super().__init__("nccl")
        self.queues, self.stuck_rank, self.before_write = [], None, lambda rank: None
        self.in_flight = lambda sender: None
        monkeypatch.setattr(nccl, "_new_group", lambda store, rank: Communicator(store, rank, self))
        monkeypatch.setattr(nccl, "_FIRST_PAYLOAD_BYTES", 4)
        monkeypatch.setattr(LinkEnd, "staged", True)
        self.live, self.peak = {CALLER: 0, CALLEE: 0}, {CALLER: 0, CALLEE: 0}
        monkeypatch.setattr(buffers, "allocate", self._allocate)

    def server(self, compute=multiply, timeout_s=10):
        server = LinkServer(LOOPBACK, LinkEnd(TERMS, self.transports, timeout_s), compute)
        self.callback(server.close)
        return server

    def link(self, servers, timeout_s=10):
        kernels = load_kernels("auto", torch.float32, 1)
        experts = RemoteExperts(*placed(servers), LinkEnd(TERMS, self.transports, timeout_s), kernels, 64)
        self.callback(experts.close)
        return experts

    def _allocate(self, shape, dtype, device):
        tensor, rank = torch.zeros(shape, dtype=dtype), CALLEE if threading.current_thread().name == "link" else CALLER
        self.live[rank] += tensor.nbytes
        self.peak[rank] = max(self.peak[rank], self.live[rank])
        weakref.finalize(tensor.untyped_storage(), self._free, rank, tensor.nbytes)
        return tensor

    def _free(self, rank, size):
        self.live[rank] -= size


def placed(servers):
    peers = {f"expert-{server.address.port}": server.address for server in servers}
    return peers, place_experts(dict.fromkeys(peers, ""), even_loads(TERMS.layers, 4))


@pytest.fixture
def gpus(monkeypatch):
    gc.disable()  # a GPU's memory cannot wait for a collection
    try:
        with Gpus(monkeypatch) as gpus:
            yield gpus
    finally:
        gc.enable()


def test_a_frozen_peer_does_not_keep_other_links_from_opening(gpus):
    first, second = gpus.server(), gpus.server()
    experts = gpus.link([first], timeout_s=600)
    with socket.create_server((LOOPBACK, 0)) as listener:
        frozen = SimpleNamespace(address=Address(*listener.getsockname()))
        experts.place(*placed([first, frozen]))
        with listener.accept()[0]:
            experts.place(*placed([first, frozen, second]))
            wait_for(lambda: experts.apply_changes() or len(experts.links) == 2)


def test_a_reply_whose_send_is_aborted_is_never_used(gpus):
    experts = gpus.link([gpus.server(timeout_s=0.3)])
    dispatch(experts, [[0, 1]])()
    gpus.stuck_rank = CALLEE
    with pytest.raises(UnavailableError, match="was lost"):
        dispatch(experts, [[0, 1]])()


def test_a_request_whose_send_is_aborted_is_never_computed(gpus):
    seen = []
    server = gpus.server(lambda layer, rows, ids, out: seen.append(ids.tolist()) or multiply(layer, rows, ids, out), 1)
    experts = gpus.link([server], timeout_s=1)
    dispatch(experts, [[0, 2]])()
    gpus.stuck_rank = CALLER
    with pytest.raises(UnavailableError, match="was lost"):
        dispatch(experts, [[0, 2]])()
    assert seen == [[[0, 2]]]


def test_a_reply_is_confirmed_while_the_next_call_is_computed(gpus):
    second_is_sent, first_is_back = threading.Event(), threading.Event()

    def compute(layer, rows, *rest):
        assert (second_is_sent if len(rows) == 1 else first_is_back).wait(30)
        return multiply(layer, rows, *rest)

    experts = gpus.link([gpus.server(compute)])
    first, second = dispatch(experts, [[0, 1]]), dispatch(experts, [[0, 1], [2, 3]])
    second_is_sent.set()
    first()
    first_is_back.set()
    second()


@pytest.mark.parametrize("earlier", [CALLER, CALLEE], ids=["the request starts first", "the reply starts first"])
def test_a_request_and_a_reply_are_in_flight_together(gpus, earlier):
    is_computing, may_reply, reply_has_left = threading.Event(), threading.Event(), threading.Event()
    both, met = threading.Barrier(2), []

    def compute(*arguments):
        is_computing.set()
        assert may_reply.wait(30)
        return multiply(*arguments)

    def meet(sender):
        """Neither payload arrives until the other is on its way."""
        if len(met) < 2:
            reply_has_left.set()
            both.wait(5)
            met.append(sender)

    experts = gpus.link([gpus.server(compute)])
    first = dispatch(experts, [[0, 1]])
    assert is_computing.wait(30)
    gpus.in_flight = meet
    if earlier == CALLEE:
        may_reply.set()
        assert reply_has_left.wait(30)
    second = dispatch(experts, [[2, 3], [0, 2]])
    may_reply.set()
    first()
    second()
    assert sorted(met[:2]) == [CALLER, CALLEE]


def test_buffers_are_not_released_while_an_unconfirmed_reply_may_still_write_to_them(gpus):
    server = gpus.server()
    experts = gpus.link([server])
    link, is_writing, release = experts.links[0], threading.Event(), threading.Event()
    gpus.callback(release.set)
    gpus.stuck_rank = CALLEE
    gpus.before_write = lambda rank: rank == CALLER and (is_writing.set(), release.wait())
    dispatch(experts, [[0, 1]])
    wait_for(lambda: link._replies)
    server.close()
    assert is_writing.wait(30)
    link._silence.limit_s = 0.05
    assert not link.await_release()
    release.set()
    wait_for(link.await_release)


@pytest.mark.parametrize(("transport", "kinds"), [("shm", ""), ("tcp", ""), ("gloo", "CALL READY DONE")])
def test_a_link_between_cpus_sends_no_confirmation(monkeypatch, transport, kinds):
    sent, send = [], Wire.send
    with Peers(transport) as peers:
        experts = peers.experts(peers.thread())
        monkeypatch.setattr(Wire, "send", lambda wire, header, *note: (sent.append(header), send(wire, header, *note)))
        dispatch(experts, [[0, 1]])()
        assert [Kind(header.kind).name for header in sent if header.kind != Kind.ALIVE] == kinds.split()


def test_a_lost_link_and_its_return_take_no_more_gpu_memory(gpus):
    failures = [1]

    def fail_once(*arguments):
        return 1 // 0 if failures and failures.pop() else multiply(*arguments)

    experts = gpus.link([gpus.server(), gpus.server(fail_once)])
    wait_for(lambda: gpus.live[CALLEE] > gpus.live[CALLER])  # both expert workers have their buffers
    before, kept = dict(gpus.live), []

    def step(chunks):
        kept.append(check := dispatch(experts, [[0, 1], [2, 3]]))  # as a graph keeps its last call
        check()

    FailoverRunner(SimpleNamespace(run=step), experts).run([])
    assert len(kept) == 2
    wait_for(lambda: len(experts._link_set.links()) == 2)
    experts.apply_changes()
    step([])
    assert gpus.peak == before


def test_a_peer_that_joins_takes_only_its_requests(gpus):
    servers = [gpus.server(), gpus.server()]
    experts = gpus.link(servers[:1])
    (kept := dispatch(experts, [[0, 1]]))()
    before = gpus.live[CALLER]
    experts.place(*placed(servers))
    wait_for(lambda: len(experts._link_set.links()) == 2)
    experts.apply_changes()
    dispatch(experts, [[0, 1], [2, 3]] * 32)()
    assert kept
    assert gpus.peak[CALLER] - before == sum(TERMS.payloads.request_bytes(rows) for rows in (64, 32, 22, 16))


def test_buffers_that_a_stuck_transfer_may_still_write_to_are_not_used_again(gpus):
    servers = [gpus.server(timeout_s=0.5), gpus.server(timeout_s=0.5)]
    experts = gpus.link(servers, timeout_s=0.5)
    lost, is_stuck, release = experts.links[0], threading.Event(), threading.Event()
    gpus.callback(release.set)

    def hold_back(rank):
        if threading.current_thread().name == f"link {lost.peer_id}" and not is_stuck.is_set():
            is_stuck.set()
            release.wait()

    gpus.before_write = hold_back
    check = dispatch(experts, [[0, 1], [2, 3]])
    assert is_stuck.wait(30)
    servers[0].close()
    with contextlib.suppress(UnavailableError):
        check()
    experts.apply_changes()
    check = dispatch(experts, [[0, 1], [2, 3]])
    wait_for(lambda: all(call.done for calls in experts._carriers[0]._calls.values() for call in calls.values()))
    release.set()
    wait_for(lambda: not lost._follower.is_alive())
    check()
