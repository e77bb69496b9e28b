"""A callee whose expert e multiplies a row by e + 1, to run in a thread or, as a script, in a process."""

import sys
import threading

import torch

from moesaic.workers.exchange.callee import LinkServer
from moesaic.workers.exchange.terms import LinkEnd, LinkTerms

TERMS = LinkTerms(fingerprint="f", dtype="float32", layers=2, width=512, top_k=2)


def multiply(layer, rows, expert_ids, out):
    tokens, ranks = torch.nonzero(expert_ids >= 0, as_tuple=True)
    out[:] = rows[tokens] * (expert_ids[tokens, ranks, None] + 1)
    return 0, 0


if __name__ == "__main__":
    print(
        LinkServer("127.0.0.1", LinkEnd(TERMS, ("shm", "gloo"), float(sys.argv[1])), multiply).address.port, flush=True
    )
    threading.Event().wait()
