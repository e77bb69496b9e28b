"""Remote experts on real links to the callees of `peer.py`."""

import contextlib
import subprocess
import sys

import torch

from moesaic.cluster.policies.expert_placement import even_loads, place_experts
from moesaic.protos.process.network import Address
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.exchange.remote_experts import RemoteExperts
from moesaic.workers.kernel_choice import load_kernels
from tests.support.clusters import LOOPBACK
from tests.workers.exchange import peer
from tests.workers.exchange.peer import TERMS, multiply

MAX_ROWS = 20_000


class Peers(contextlib.ExitStack):
    def __init__(self, transport="gloo"):
        super().__init__()
        self.transports, self.kernels = (transport,), "auto"

    def thread(self, compute=multiply, timeout_s=10):
        server = peer.serve(LinkEnd(TERMS, self.transports, timeout_s), compute)
        self.callback(server.close)
        return server.address

    def process(self, timeout_s):
        process = self.enter_context(
            subprocess.Popen([sys.executable, peer.__file__, str(timeout_s)], stdout=subprocess.PIPE)
        )
        self.callback(process.kill)
        return process, Address(LOOPBACK, int(process.stdout.readline()))

    def experts(self, *addresses, timeout_s=10, terms=TERMS, secret=""):
        """Four experts, dealt out over the peers."""
        names = {f"expert-{index}": address for index, address in enumerate(addresses)}
        end = LinkEnd(terms, self.transports, timeout_s, secret=secret)
        placement = place_experts(dict.fromkeys(names, ""), even_loads(TERMS.layers, 4))
        experts = RemoteExperts(names, placement, end, load_kernels(self.kernels, torch.float32, 1), MAX_ROWS)
        self.callback(experts.close)
        return experts


def dispatch(experts, ids):
    """Start a call, and return a function that checks its result."""
    ids = torch.tensor(ids, dtype=torch.int32)
    rows, weights = torch.randn(len(ids), TERMS.width), torch.rand(ids.shape)
    call = experts.dispatch(0, rows, ids, weights)
    call.start()

    def check():
        call.wait()
        torch.testing.assert_close(call.combine(), rows * (weights * (ids + 1)).sum(1, keepdim=True))

    return check
