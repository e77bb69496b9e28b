"""A worker's process that sends itself a signal in the middle of its work for another worker."""

import json
import os
import sys

from bench.harness import bare_workers
from moesaic.workers.attention.splitting.guest import Guest
from moesaic.workers.models.layers.layer import Layer


class DoomedProcess(bare_workers.AttentionProcess):
    module = "tests.workers.attention.splitting.doomed"


def signal_at_call(owner, name, count, signal):
    calls, call = [], getattr(owner, name)

    def doomed(*arguments):
        calls.append(1)
        if len(calls) == count:
            os.kill(os.getpid(), signal)
        return call(*arguments)

    setattr(owner, name, doomed)


if __name__ == "__main__":
    order = json.loads(sys.argv[1])
    during, signal = order["attention"].pop("doom")
    signal_at_call(*((Guest, "_attend", 5) if during == "heads" else (Layer, "mix", 20)), signal)
    bare_workers.serve(order)
