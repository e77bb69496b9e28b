"""A real router and real engines, with a script in place of the model."""

import threading

from moesaic.protos.contracts.settings import DeploymentSettings, RouterSettings
from moesaic.protos.worker_pb2 import Progress
from moesaic.workers.attention.cache.block_pool import BlockPool
from moesaic.workers.attention.engine import Engine
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.service import EngineService
from tests.support.clusters import LOOPBACK, Cluster

MODEL, SECRET = "scripted", "the-secret"
VOCAB_SIZE = 271
FILLER = 70  # a letter, in both tokenizers


class Script:
    """Answers with `tokens`, then with `FILLER` for ever. After `hold`, it runs only the steps that are allowed."""

    def __init__(self):
        self.tokens = []
        self.prompts = []  # of each sequence that has been answered
        self.steps = 0
        self._permits = None

    def hold(self):
        self._permits = threading.Semaphore(0)

    def allow(self, steps):
        self._permits.release(steps)

    def release(self):
        permits, self._permits = self._permits, None
        if permits:
            permits.release()

    def run(self, chunks):
        if permits := self._permits:
            permits.acquire()
        self.steps += 1
        return [self._progress(chunk) for chunk in chunks]

    def _progress(self, chunk):
        sequence = chunk.sequence
        if chunk.end < len(sequence.tokens):
            return Progress()
        if not (made := chunk.end - sequence.prompt_length):
            self.prompts.append(list(sequence.tokens))
        progress = Progress(token_id=self.tokens[made] if made < len(self.tokens) else FILLER)
        if sequence.sampling.HasField("logprobs"):
            progress.logprob.token_id = progress.token_id
            for alternative in range(sequence.sampling.logprobs):
                progress.logprob.top.add(token_id=alternative, logprob=-1)
        return progress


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
        engine.start(Scheduler(BlockPool(blocks), batch_tokens, max_running, prefix_cache=True), script)
        service = EngineService(engine, LOOPBACK, self._timeout_s, SECRET)
        for close in (service.close, engine.close, script.release):
            self.callback(close)
        self.serve_from(f"attention-{len(self.scripts)}", service.address)
        self.scripts.append(script)
        self.engines.append(engine)
        self.services.append(service)
