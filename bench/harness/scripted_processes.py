"""A router and an engine in processes of their own, with a script in place of the model."""

import contextlib
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import psutil

from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.protos.contracts.settings import DeploymentSettings, RouterSettings
from moesaic.protos.inference_pb2 import TokenLogprob
from moesaic.protos.process.network import Address
from moesaic.router.server import RouterServer
from moesaic.workers.attention.cache.manager import CacheManager
from moesaic.workers.attention.engine import Engine
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.step import TO_CHOOSE, ChunkOutput, StepOutput, StepPlan
from moesaic.workers.attention.service import EngineService

_ANY_PORT = Address("127.0.0.1", 0)
_SECRET = "bench"
_TIMEOUT_S = 60
_TOKEN = 1000
_MAX_REQUESTS = 4096


class PacedRunner:
    """A stand-in for the model, whose every step takes the same time and gives the same token."""

    def __init__(self, step_s: float) -> None:
        self._step_s = step_s

    def run(self, plan: StepPlan) -> StepOutput:
        time.sleep(self._step_s)
        token = TokenLogprob(token_id=_TOKEN)
        return [ChunkOutput([token] if chunk.next_token == TO_CHOOSE else [], []) for chunk in plan.chunks]


class FullBatchScheduler(Scheduler):
    """A scheduler that waits for a whole batch, which proves that the routers hold that many streams at once."""

    streams = 0
    _seen = 0, math.inf  # how many were waiting, and when that last changed

    def plan(self) -> StepPlan:
        if len(self.waiting) != self._seen[0]:
            self._seen = len(self.waiting), time.monotonic()
        are_others_refused = time.monotonic() > self._seen[1] + _TIMEOUT_S  # which their clients then report
        if self.running or len(self.waiting) >= self.streams or are_others_refused:
            return super().plan()
        time.sleep(0.02)
        return StepPlan()


def run_engine(pipe: Connection, scheduler: type[Scheduler], batch: int, step_s: float) -> None:
    FullBatchScheduler.streams = batch
    engine = Engine(max_jobs=max(batch, _MAX_REQUESTS))
    engine.start(scheduler(CacheManager(1 << 16), 1 << 16, batch, True), PacedRunner(step_s))
    pipe.send(EngineService(engine, _ANY_PORT.host, _TIMEOUT_S, _SECRET).address)
    pipe.recv()


def run_router(pipe: Connection, worker: Address) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # as under Ray
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    model = fetch_model(DEFAULT_MODEL)
    deployment = DeploymentSettings("scripted", "", model.folder, model.spec.vocab_size, 4096)
    settings = RouterSettings(deployment, _MAX_REQUESTS, _TIMEOUT_S, _SECRET)
    router = RouterServer(settings, _ANY_PORT, _ANY_PORT)
    router.load_tokenizer()
    router.set_workers({"scripted": worker}, ["scripted"])
    while not router.poll(0.01).open_jobs:
        pass
    pipe.send((str(router.grpc_address), f"http://{router.http_address}/v1"))
    pipe.recv()


@contextlib.contextmanager
def in_process(function: Callable[..., None], *arguments: object) -> Iterator[tuple[psutil.Process, Any]]:
    """The process, and the first thing that it sends."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=function, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield psutil.Process(process.pid), ours.recv()
    finally:
        process.kill()
        process.join()
