"""The calls into NCCL and CUDA, against imitations of both."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from moesaic.workers.exchange.protocol.wire import LinkError
from moesaic.workers.exchange.transports import communicator
from moesaic.workers.exchange.transports.interface import CALLEE, CALLER
from moesaic.workers.kernels import streams

CUDA = torch.device("cuda", 0)
IN_PROGRESS, REMOTE_ERROR = 7, 6
UNIQUE_ID = bytes(range(128))  # with a zero in it, as real ones have


class Store(dict):
    set = dict.__setitem__


class Nccl:
    """A non-blocking NCCL: each call is in progress for three polls, and only then is a transfer launched."""

    def __init__(self):
        self.events, self.made, self.polls_left, self.result, self.launch = [], [], 0, 0, None
        self.was_polled = threading.Event()
        self.functions = SimpleNamespace(
            ncclGetUniqueId=lambda unique_id: ctypes.memmove(ctypes.byref(unique_id), UNIQUE_ID, 128) and 0,
            ncclCommInitRankConfig=self._init,
            ncclSend=lambda *arguments: self._post("send", *arguments),
            ncclRecv=lambda *arguments: self._post("recv", *arguments),
            ncclCommGetAsyncError=self._poll,
            ncclCommAbort=lambda handle: self.events.append("abort"),
            ncclGetErrorString=lambda result: b"remote error",
            ncclGetLastError=lambda handle: b"port down",
        )

    def _init(self, handle, ranks, unique_id, rank, config):
        handle.value, self.polls_left = 1, 3
        self.made.append((ranks, bytes(unique_id), rank, config.blocking, config.max_ctas))
        return IN_PROGRESS

    def _post(self, name, address, count, kind, peer, handle, stream):
        assert not self.polls_left
        self.polls_left, self.launch = 3, (name, address, count, peer, stream)
        return IN_PROGRESS

    def _poll(self, handle, state):
        assert "abort" not in self.events
        self.was_polled.set()
        self.polls_left = max(self.polls_left - 1, 0)
        state.value = IN_PROGRESS if self.polls_left else self.result
        if self.launch and not self.polls_left:
            self.events.append(self.launch)
            self.launch = None
        return 0


@pytest.fixture
def nccl(monkeypatch):
    nccl = Nccl()

    def new_event(blocking=False):
        return SimpleNamespace(
            record=lambda stream: nccl.events.append("event"),
            synchronize=lambda: nccl.events.append("sleep" if blocking else "spin"),
        )

    monkeypatch.setattr(communicator, "_library", lambda: nccl.functions)
    monkeypatch.setattr(torch.cuda, "Event", new_event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=77))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: nccl.events.append("keep memory"))
    return nccl


def test_both_ends_make_one_non_blocking_communicator_of_few_channels(nccl):
    store = Store()
    for rank in (CALLER, CALLEE):
        communicator.Communicator(store, rank)
    assert nccl.made == [(2, UNIQUE_ID, rank, 0, 4) for rank in (CALLER, CALLEE)]


@pytest.mark.parametrize("name", ["send", "recv"])
def test_a_wait_sleeps_on_an_event_that_follows_the_launch(nccl, name):
    payload = torch.empty(3, 5)
    getattr(communicator.Communicator(Store(), CALLER), name)([payload], CALLEE, 0).wait()
    assert nccl.events == ["keep memory", (name, payload.data_ptr(), 60, CALLEE, 77), "event", "sleep"]


def test_a_transfer_fails_with_nccls_reason(nccl):
    transfer = communicator.Communicator(Store(), CALLER).send([torch.empty(1)], CALLEE, 0)
    nccl.result = REMOTE_ERROR
    with pytest.raises(LinkError, match=r"remote error.*port down"):
        transfer.wait()


def test_an_abort_ends_the_wait_for_a_peer_that_never_connects(nccl):
    own = communicator.Communicator(Store(), CALLER)
    nccl.polls_left = float("inf")
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(own.send, [torch.empty(1)], CALLEE, 0)
        assert nccl.was_polled.wait(30)
        own.abort()
        own.abort()
        assert isinstance(sending.exception(), LinkError)
    assert nccl.events.count("abort") == 1


def test_no_two_links_share_a_stream_and_a_lost_links_is_used_again(nccl, monkeypatch):
    flags = []

    def create(stream, flag, priority):
        flags.append((flag, priority))
        stream.contents.value = len(flags)

    driver = SimpleNamespace(cuStreamCreateWithPriority=create)
    driver.cuDeviceGet = driver.cuDevicePrimaryCtxRetain = driver.cuCtxSetCurrent = lambda *arguments: 0
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda address, device: address)
    monkeypatch.setitem(streams._spare_streams, CUDA, streams.deque())
    held = [streams.SideStream(CUDA, exclusive=True) for _ in range(100)]
    del held[50:]
    held += [streams.SideStream(CUDA, exclusive=True) for _ in range(50)]
    assert len({stream._stream for stream in held}) == 100
    assert flags == [(1, -1)] * 100
    held[0].finish()
    assert nccl.events == ["event", "sleep"]
