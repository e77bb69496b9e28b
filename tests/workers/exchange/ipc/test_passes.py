"""The kernels of both ends in one thread, launch by launch: what the expert side picks, merges and refuses."""

import time

import pytest
import torch

from bench.harness.device import DEVICE
from moesaic.workers.exchange.device import picking
from moesaic.workers.exchange.device.carrier import IpcCarrier
from moesaic.workers.exchange.device.link import IpcLink
from moesaic.workers.exchange.device.outbox import Outbox
from moesaic.workers.exchange.device.passes import Inbox, Passes
from moesaic.workers.exchange.device.splitter import DeviceSplitter
from moesaic.workers.exchange.protocol.buffers import BufferPool, RequestBuffer
from moesaic.workers.exchange.protocol.terms import LinkEnd, LinkTerms
from moesaic.workers.exchange.splitting import split_in_python
from moesaic.workers.kernels.formats import ExpertFormat
from moesaic.workers.kernels.interface import LATER, ExpertTable
from moesaic.workers.kernels.memory import host_word
from tests.support.triton import HALF, FromHost, triton_kernels
from tests.workers.kernels.operations import expert_table, random_experts

pytestmark = pytest.mark.slow

TERMS = LinkTerms("f", "bfloat16", layers=8, experts=4, width=24, top_k=3)
END, FORM, MAX_ROWS = LinkEnd(TERMS, ("ipc",), 1, DEVICE), ExpertFormat(24, 8), 8
LONG_NS = 10**12


def routed(tokens, experts=TERMS.experts):
    ids = torch.rand(tokens, experts).argsort()[:, : TERMS.top_k].int().contiguous()
    return torch.randn(tokens, TERMS.width).to(DEVICE, HALF), ids.to(DEVICE), torch.rand(ids.shape).to(DEVICE)


class Caller:
    """An attention worker's end of one link, without its socket."""

    def __init__(self, rig, place):
        _, requests, replies = map(list, zip(*TERMS.payloads.buffer_sizes(MAX_ROWS), strict=True))
        self.link = link = IpcLink.__new__(IpcLink)
        link.outbox, link.peers_outbox = Outbox(requests, DEVICE), Outbox(replies, DEVICE)
        link.is_lost = host_word(DEVICE)
        self.slots = BufferPool(END, 0, MAX_ROWS).slots_for(
            [[RequestBuffer(TERMS, link.outbox.payload(slot), 0) for slot in range(4)]]
        )
        self._rig, self._splitter, self._carrier = rig, DeviceSplitter(TERMS, rig.kernels), IpcCarrier(DEVICE)
        self._splitter.use(self.slots, torch.zeros(TERMS.layers, TERMS.experts, dtype=torch.int32))
        self._carrier.use([link])
        rig.passes.set_link(place, Inbox(link.peers_outbox, link.outbox, MAX_ROWS))

    def call(self, layer, tokens=1, slot=0, spoil=lambda request, counts: None, busy_ns=0):
        """Returns a function that waits for the reply, and checks it."""
        rows, ids, weights = routed(tokens)
        split = self._splitter.split(self.slots[slot], layer, rows, ids, weights)
        spoil(self.slots[slot].requests[0].views(tokens), split.counts)
        self._carrier.put(self.slots[slot], layer, split.counts)
        torch.as_tensor(self.link.outbox._memory)[128 * slot :][:16].view(torch.int64)[1] = busy_ns

        def check():
            self._carrier.wait(self.slots[slot])
            expected = rows.new_empty(ids.numel(), TERMS.width)
            self._rig.kernels.experts(rows, ids, self._rig.tables[layer], expected)
            assert torch.equal(self.slots[slot].outputs[: ids.numel()], expected)

        return check


class Rig:
    """An expert worker with three callers."""

    def __init__(self):
        torch.manual_seed(0)
        self.kernels = triton_kernels(HALF)
        tables = [
            expert_table(FromHost(self.kernels), FORM, random_experts(4, FORM, HALF)) for _ in range(TERMS.layers)
        ]
        self.tables = [ExpertTable(own.blobs.to(DEVICE), own.slots.to(DEVICE), FORM) for own in tables]
        self.passes = Passes(TERMS, self.kernels, FORM)
        self.passes.use_experts(self.tables)
        self.callers = [Caller(self, place) for place in range(3)]
        self.set(MAX_HOLD_NS=LONG_NS, LARGE_CALL_PAIRS=100)

    def set(self, **words):
        for name, value in words.items():
            self.passes.state[getattr(picking, name).value] = value

    def run(self, **words):
        """One pass. Returns why it stopped, its layer, and the callers in it."""
        self.set(STOP=picking.RUNNING.value, **words)
        self.passes.run()
        callers = self.passes.links[:, picking.WORD.value].nonzero().flatten().tolist()
        return *self.passes.state[[picking.STOP.value, picking.LAYER.value]].tolist(), callers


@pytest.fixture
def rig():
    return Rig()


def test_calls_of_one_layer_share_a_pass_as_far_as_they_fit_and_each_gets_its_own_outputs(rig):
    checks = [caller.call(2, tokens) for caller, tokens in zip(rig.callers, (3, 4, 2), strict=True)]
    assert [rig.run(), rig.run(), rig.run()] == [(0, 2, [0, 1]), (0, 2, [2]), (picking.IDLE, -1, [])]
    for check in checks:
        check()
    assert rig.passes.load.sum(1).tolist() == [0, 0, 9 * TERMS.top_k, 0, 0, 0, 0, 0]
    assert rig.passes.state[picking.BUSY_NS.value] > 0


def test_without_merging_calls_run_singly_and_a_callers_micro_batches_run_in_their_order(rig):
    first, second, _ = rig.callers
    checks = [first.call(1, slot=1), first.call(2, slot=0), second.call(1)]
    assert [rig.run(MAX_HOLD_NS=0)[1:] for _ in checks] == [(1, [0]), (1, [1]), (2, [0])]
    for check in checks:
        check()


def test_while_the_experts_are_the_bottleneck_a_caller_catches_up_across_steps_and_then_shares_every_pass(rig):
    ahead, behind, _ = rig.callers
    check_ahead = ahead.call(1)
    for layer in (6, 7, 0):
        check = behind.call(layer)
        assert rig.run(USUAL_PASS_NS=LONG_NS)[1:] == (layer, [1])
        check()
    check = behind.call(1)
    assert rig.run(USUAL_PASS_NS=LONG_NS)[1:] == (1, [0, 1])
    check()
    check_ahead()


def test_a_caller_that_is_expected_is_waited_for_but_only_as_long_as_merging_would_save(rig):
    first, second, _ = rig.callers
    checks = first.call(3), second.call(3)
    rig.run()
    for check in checks:
        check()
    check, started_s = first.call(4), time.monotonic()
    assert rig.run(USUAL_PASS_NS=10**9)[1:] == (4, [0])
    assert time.monotonic() - started_s > 1
    check()


@pytest.mark.parametrize(("busy_ns", "tokens"), [(2 * LONG_NS, 1), (0, 8)], ids=["slow callers", "a large call"])
def test_otherwise_the_oldest_call_goes_first(rig, busy_ns, tokens):
    rig.callers[0].call(3, tokens, busy_ns=busy_ns)
    rig.set(STOP=picking.RUNNING.value)
    rig.passes.interrupt.fill_(1)
    rig.passes.pick()  # which notes its arrival
    rig.passes.interrupt.fill_(0)
    rig.callers[1].call(2)
    assert rig.run(USUAL_PASS_NS=LONG_NS, LARGE_CALL_PAIRS=20)[1:] == (3, [0])


SPOILED = {
    "an id too high": lambda request, counts: request[1][0, 0].fill_(4),
    "an id too low": lambda request, counts: request[1][0, 0].fill_(-2),
    "an id twice": lambda request, counts: request[1][1, 0].copy_(request[1][1, 1]),
    "fewer ids than pairs": lambda request, counts: request[1][0, 0].fill_(-1),
    "more ids than pairs": lambda request, counts: counts[0, 1].sub_(1),
}


@pytest.mark.parametrize("fault", [*SPOILED, "an expert that is not held"])
def test_a_pass_that_the_device_cannot_compute_is_answered_to_nobody_and_waits_for_the_host(rig, fault):
    if fault not in SPOILED:
        rig.tables[1].slots[:2] = LATER
    rig.callers[0].call(1, 2, spoil=SPOILED.get(fault, lambda *_: None))
    rig.callers[1].call(1, 3)
    assert rig.run() == (picking.NEEDS_HOST, 1, [0, 1])
    rig.passes.run()  # as the rest of a graph would
    assert [len(call.rows) for call in rig.passes.fetched_calls().values()] == [2, 3]
    assert not any(torch.as_tensor(own.link.peers_outbox._memory)[:512].any() for own in rig.callers)
    assert not rig.passes.load.any()


@pytest.mark.parametrize("counts", [(9, 9), (2, 7), (0, 1)], ids=["too many rows", "too many pairs", "no rows"])
def test_a_word_that_is_no_valid_call_marks_its_link_and_nothing_is_read_for_it(rig, counts):
    rig.callers[1].call(1, spoil=lambda request, own: own[0].copy_(torch.tensor(counts)))
    assert rig.run() == (picking.INTERRUPTED, -1, [])
    assert rig.passes.links[:3, picking.IS_BAD.value].tolist() == [0, 1, 0]


def test_a_request_without_its_word_is_not_seen_and_a_reply_without_its_word_ends_only_with_the_link(rig):
    caller = rig.callers[0]
    caller._splitter.split(caller.slots[0], 1, *routed(2))
    assert rig.run()[0] == picking.IDLE
    check = caller.call(1)
    caller.link.is_lost.fill_(1)
    with pytest.raises(AssertionError):
        check()


@pytest.mark.parametrize(("tokens", "real", "peers"), [(1, 1, 1), (7, 4, 3), (300, 300, 40)])
def test_the_split_on_the_device_writes_what_the_one_in_python_does(tokens, real, peers):
    torch.manual_seed(0)
    peer_of = torch.randint(peers, (2, 50), dtype=torch.int32)
    terms = LinkTerms("f", "bfloat16", layers=2, experts=50, width=24, top_k=3)
    ours, theirs = (BufferPool(LinkEnd(terms, (), 1, DEVICE), peers, tokens).slots for _ in range(2))
    splitter = DeviceSplitter(terms, triton_kernels(HALF))
    splitter.use(ours, peer_of)
    inputs = routed(tokens, 50)
    split = splitter.split(ours[0], 1, *inputs, torch.tensor([real], dtype=torch.int32, device=DEVICE))
    expected = split_in_python(theirs[0], peer_of[1], *(own[:real] for own in inputs))
    assert split.counts[:peers].tolist() == expected.counts.tolist()
    assert split.order.tolist() == expected.order.tolist() + expected.order.tolist()[-1:] * (tokens - real)
    for own, other, (rows, _) in zip(ours[0].requests, theirs[0].requests, expected.counts.tolist(), strict=True):
        assert not rows or torch.equal(own.views(rows)[0], other.views(rows)[0])
