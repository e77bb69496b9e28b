"""A scripted attention worker in a process of its own, which is killed by any step that holds a certain prompt."""

import os
import signal
import sys

from moesaic.protos.worker_pb2 import Progress
from moesaic.workers.attention.cache.block_pool import BlockPool
from moesaic.workers.attention.engine import Engine
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.service import EngineService


class Crashing:
    def __init__(self, poison, filler):
        self._poison = poison
        self._filler = filler

    def run(self, chunks):
        if any(chunk.sequence.tokens[0] == self._poison for chunk in chunks):
            os.kill(os.getpid(), signal.SIGKILL)
        return [Progress(token_id=self._filler) for _ in chunks]


if __name__ == "__main__":
    secret, poison, filler = sys.argv[1:]
    engine = Engine()
    engine.start(Scheduler(BlockPool(1 << 16), 1 << 16, 256, prefix_cache=True), Crashing(int(poison), int(filler)))
    print(EngineService(engine, "127.0.0.1", 10, secret).address.port, flush=True)
    sys.stdin.read()
    os._exit(0)  # an ordinary exit would wait for the router to end its stream
