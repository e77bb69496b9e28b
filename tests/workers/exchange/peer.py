"""A callee whose expert e multiplies a row by e + 1, to run in a thread or, as a script, in a process."""

import sys
import threading

import torch

from moesaic.workers.exchange.link_server import LinkServer
from moesaic.workers.exchange.mailboxes.server import MailboxServer
from moesaic.workers.exchange.protocol.terms import LinkEnd, LinkTerms
from moesaic.workers.experts.call_merger import CallMerger

TERMS = LinkTerms(fingerprint="f", dtype="float32", layers=2, experts=4, width=512, top_k=2)


def multiply(layer, rows, expert_ids, out):
    tokens, ranks = torch.nonzero(expert_ids >= 0, as_tuple=True)
    out[:] = rows[tokens] * (expert_ids[tokens, ranks, None] + 1)
    return 0, 0


def serve(end, compute=multiply):
    mailboxes = MailboxServer(end, CallMerger(compute, None).compute_together) if end.has_mailboxes else None
    return LinkServer("127.0.0.1", end, compute, mailboxes)


if __name__ == "__main__":
    print(serve(LinkEnd(TERMS, ("shm", "tcp", "gloo"), float(sys.argv[1]))).address.port, flush=True)
    threading.Event().wait()
