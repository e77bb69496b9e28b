"""An expert worker that is killed in the middle of a reply. Run it with a folder, a kind of link and the secret."""

import itertools
import os
import signal
import sys
import threading
from types import SimpleNamespace

from moesaic.workers.exchange.protocol.terms import MAILBOXES, LinkEnd
from moesaic.workers.exchange.protocol.wire import Kind, Wire
from moesaic.workers.exchange.transports import nccl
from moesaic.workers.exchange.transports.gloo import GlooTransport

LINKS = {"shm": "shm", "tcp": "tcp", "gloo": "gloo", "staged": "gloo", "simulated nccl": "nccl"}
_DIES_AT = 20  # calls


def gloo_as_nccl(store, rank):
    transport = GlooTransport(store._wire, rank, 10)
    return SimpleNamespace(send=transport._group.send, recv=transport._group.recv, abort=transport.abort)


def simulate(kind, set_attribute):
    """The GPU's transports then run on host tensors, with gloo in NCCL's place."""
    set_attribute(LinkEnd, "staged", kind == "staged")
    set_attribute(nccl, "_new_group", gloo_as_nccl)
    of = LinkEnd.of
    set_attribute(LinkEnd, "of", lambda *given: LinkEnd(**vars(of(*given)) | {"transports": (LINKS[kind],)}))


def main(folder, kind, secret):
    from pathlib import Path

    from bench.harness.bare_workers import sole_holder, worker_settings
    from moesaic.workers.experts.worker import ExpertWorker

    simulate(kind, setattr)
    calls, is_doomed, run_pass, send = itertools.count(), threading.Event(), ExpertWorker._run_pass, Wire.send

    def spoil(worker, layer, rows, expert_ids, out):
        run_pass(worker, layer, rows, expert_ids, out)
        if next(calls) == _DIES_AT:
            out.view(-1)[out.numel() // 2 :] = 1000
            if kind in MAILBOXES:
                os.kill(os.getpid(), signal.SIGKILL)
            is_doomed.set()
            nccl.NcclTransport.send = GlooTransport.send = lambda transport, payload: None  # it never arrives

    def send_and_die(wire, header, note=b""):
        send(wire, header, note)  # so the caller commits to its receive
        if is_doomed.is_set() and header.kind == Kind.DONE:
            os.kill(os.getpid(), signal.SIGKILL)

    ExpertWorker._run_pass, Wire.send = spoil, send_and_die
    ExpertWorker._follow_store = lambda worker: None  # so that a mailbox's passes come to Python too
    settings = worker_settings(Path(folder), "cpu", dtype="float32", peer_timeout_s=10, secret=secret)
    print(ExpertWorker(settings, sole_holder(Path(folder)).held_by("expert-0")).info.address.port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
