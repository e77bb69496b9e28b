"""NCCL's rules are stricter than gloo's, so a busy cluster on gloo is held to them here."""

import itertools
import threading
from collections import defaultdict

from moesaic.workers.exchange.protocol.wire import Kind, Wire
from moesaic.workers.exchange.transports.gloo import GlooTransport
from tests.support.clusters import start_cluster
from tests.support.exactness import REQUESTS


def test_transfers_match_in_size_and_order_and_follow_a_commitment(tiny, monkeypatch):
    events = defaultdict(list)  # by (link, rank): the headers that it read and the transfers that it posted
    names, construct, read = {}, GlooTransport.__init__, Wire.receive

    def name(transport, wire, rank, timeout_s):
        ports = frozenset([wire._socket.getsockname()[1], wire._socket.getpeername()[1]])
        names[transport] = names[wire] = ports, rank
        construct(transport, wire, rank, timeout_s)

    def receive_header(wire):
        header = read(wire)
        if header.kind not in (Kind.ALIVE, Kind.NOTE):
            events[names[wire]].append((Kind(header.kind).name, None, threading.get_ident()))
        return header

    def recording(method):
        def post(transport, payload):
            events[names[transport]].append((method.__name__, (payload.dtype, payload.numel()), threading.get_ident()))
            return method(transport, payload)

        return post

    monkeypatch.setattr(GlooTransport, "__init__", name)
    monkeypatch.setattr(Wire, "receive", receive_header)
    for method in (GlooTransport.send, GlooTransport.receive):
        monkeypatch.setattr(GlooTransport, method.__name__, recording(method))
    with start_cluster(
        tiny, {"attention.workers": 2, "experts.workers": 3, "exchange.link": "gloo", "exchange.micro_batches": 3}
    ) as cluster:
        cluster.generate_all([(prompt, options | {"max_tokens": 6}) for prompt, options in REQUESTS])

    links = {link for link, _ in events}
    assert len(links) == 6
    for link in links:
        caller, callee = events[link, 0], events[link, 1]
        # Nothing is posted but in answer to the peer's commitment, so at the end no receive waits.
        for end, commitments in ((caller, {"send": "READY", "receive": "DONE"}), (callee, {"receive": "CALL"})):
            kinds = [kind for kind, _, _ in end]
            assert all(before == commitments.get(kind, before) for before, kind in itertools.pairwise(kinds))
            assert kinds.count("send") == kinds.count("receive") > 0
        mirror = {"send": "receive", "receive": "send"}
        assert [(kind, size) for kind, size, _ in caller if size] == [
            (mirror[kind], size) for kind, size, _ in callee if size
        ]
        assert all(len({thread for _, size, thread in end if size}) == 1 for end in (caller, callee))
