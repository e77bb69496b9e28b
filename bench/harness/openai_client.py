"""Sending token ids to any server with OpenAI's /v1/completions, through the client of `moesaic bench`."""

import asyncio
import time
from collections.abc import Sequence

import numpy as np

from bench.harness.grpc_load import Run, Trace
from moesaic.cluster.load.server import Outcome, Target, connect
from moesaic.cluster.load.workloads import Request

_TIMEOUT_S = 3600


def send(url: str, prompts: Sequence[list[int]], output_tokens: int) -> Run:
    """All at once, greedy, with EOS ignored. `url` ends in /v1."""
    return asyncio.run(_send(url, prompts, output_tokens))


async def _send(url: str, prompts: Sequence[list[int]], output_tokens: int) -> Run:
    async with connect(Target(url, timeout_s=_TIMEOUT_S)) as server:
        body = {"model": await server.first_model(), "max_tokens": output_tokens, "temperature": 0, "ignore_eos": True}
        body["stream_options"] = {"include_usage": True}
        requests = [Request("completions", body | {"prompt": prompt}) for prompt in prompts]
        start_s = time.perf_counter()
        outcomes = await asyncio.gather(*(server.send(request, Outcome(start_s)) for request in requests))
        wall_s = time.perf_counter() - start_s
    return Run([_trace(outcome, output_tokens) for outcome in outcomes], wall_s)


def _trace(outcome: Outcome, output_tokens: int) -> Trace:
    """Servers may join tokens in a chunk, so only the first and the last time are measured."""
    if outcome.error or outcome.first_s is None or outcome.counted_tokens != output_tokens:
        return Trace(0.0, error=outcome.error or "Incomplete")
    return Trace(0.0, (np.linspace(outcome.first_s, outcome.last_s, output_tokens) - outcome.due_s).tolist())
