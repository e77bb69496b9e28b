"""A real router and real engines, with a script in place of the model."""

import threading

from moesaic.protos.contracts.settings import DeploymentSettings, RouterSettings
from moesaic.protos.inference_pb2 import TokenLogprob
from moesaic.workers.attention.cache.manager import CacheManager
from moesaic.workers.attention.engine import Engine
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.step import TO_CHOOSE, ChunkOutput
from moesaic.workers.attention.service import EngineService
from tests.support.clusters import LOOPBACK, Cluster
from tests.support.step_plans import PromptTracker

MODEL, SECRET = "scripted", "the-secret"
VOCAB_SIZE = 271
FILLER = 70  # a letter, in both tokenizers


class Script:
    """Answers with `tokens`, then with `FILLER` for ever. After `hold`, it runs only the steps that are allowed."""

    def __init__(self):
        self.tokens = []
        self.prompts = []  # of each sequence that has been answered
        self.steps = 0
        self.tracker = PromptTracker()
        self._permits = None

    def hold(self):
        self._permits = threading.Semaphore(0)

    def allow(self, steps):
        self._permits.release(steps)

    def release(self):
        permits, self._permits = self._permits, None
        if permits:
            permits.release()

    def run(self, plan):
        if permits := self._permits:
            permits.acquire()
        self.steps += 1
        return list(map(self._output, plan.chunks, self.tracker.prompts(plan)))

    def _output(self, chunk, prompt):
        if chunk.next_token != TO_CHOOSE:
            return ChunkOutput([], [])
        if not (made := chunk.end - len(prompt.tokens)):
            self.prompts.append(list(prompt.tokens))
        token = TokenLogprob(token_id=self.tokens[made] if made < len(self.tokens) else FILLER)
        for alternative in range(prompt.sampling.logprobs):
            token.top.add(token_id=alternative, logprob=-1)
        return ChunkOutput([token], [])


class ScriptedCluster(Cluster):
    def __init__(
        self,
        folder,
        workers=1,
        context=1 << 20,
        max_requests=2048,
        timeout_s=10,
        router=None,
        deployment=None,
        **worker_options,
    ):
        served = DeploymentSettings(MODEL, MODEL, folder, VOCAB_SIZE, context, **deployment or {})
        super().__init__(RouterSettings(served, max_requests, timeout_s, SECRET, **router or {}))
        self._timeout_s = timeout_s
        self.scripts, self.engines, self.services = [], [], []
        for _ in range(workers):
            self.add_worker(**worker_options)

    @property
    def script(self):
        return self.scripts[0]

    def add_worker(self, blocks=1 << 16, batch_tokens=64, max_running=256, max_jobs=2048, script=None):
        script, engine = script or Script(), Engine(max_jobs=max_jobs)
        engine.start(Scheduler(CacheManager(blocks), batch_tokens, max_running, prefix_cache=True), script)
        service = EngineService(engine, LOOPBACK, self._timeout_s, SECRET)
        for close in (service.close, engine.close, script.release):
            self.callback(close)
        self.serve_from(f"attention-{len(self.scripts)}", service.address)
        self.scripts.append(script)
        self.engines.append(engine)
        self.services.append(service)
