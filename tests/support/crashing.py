"""A scripted attention worker in a process of its own, which is killed by any step that holds a certain prompt."""

import os
import signal
import sys

from moesaic.protos.inference_pb2 import TokenLogprob
from moesaic.workers.attention.cache.manager import CacheManager
from moesaic.workers.attention.engine import Engine
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.step import ChunkOutput
from moesaic.workers.attention.service import EngineService
from tests.support.step_plans import PromptTracker


class Crashing:
    def __init__(self, poison, filler):
        self._poison = poison
        self._filler = filler
        self._tracker = PromptTracker()

    def run(self, plan):
        if any(prompt.tokens[0] == self._poison for prompt in self._tracker.prompts(plan)):
            os.kill(os.getpid(), signal.SIGKILL)
        return [ChunkOutput([TokenLogprob(token_id=self._filler)], []) for _ in plan.chunks]


if __name__ == "__main__":
    secret, poison, filler = sys.argv[1:]
    engine = Engine()
    engine.start(Scheduler(CacheManager(1 << 16), 1 << 16, 256, prefix_cache=True), Crashing(int(poison), int(filler)))
    print(EngineService(engine, "127.0.0.1", 10, secret).address.port, flush=True)
    sys.stdin.read()
    os._exit(0)  # an ordinary exit would wait for the router to end its stream
