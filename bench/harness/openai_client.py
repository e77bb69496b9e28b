"""`bench.load`'s measurement, for any server with OpenAI's /v1/completions."""

import asyncio
import json
import time
from collections.abc import Sequence
from typing import Any

import aiohttp

from bench.harness.grpc_load import Run, Trace


def send(url: str, prompts: Sequence[list[int]], output_tokens: int) -> Run:
    """All at once, greedy, with EOS ignored. `url` ends in /v1."""
    return asyncio.run(_send(url, prompts, output_tokens))


async def _send(url: str, prompts: Sequence[list[int]], output_tokens: int) -> Run:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        async with session.get(f"{url}/models") as response:
            model = (await response.json())["data"][0]["id"]
        body = {"model": model, "max_tokens": output_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        start_s = time.perf_counter()
        traces = await asyncio.gather(*(_request(session, url, body | {"prompt": p}, start_s) for p in prompts))
        return Run(traces, time.perf_counter() - start_s)


async def _request(session: aiohttp.ClientSession, url: str, body: dict[str, Any], start_s: float) -> Trace:
    trace, counted = Trace(0.0), 0
    try:
        async with session.post(f"{url}/completions", json=body, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    counted = (chunk.get("usage") or {}).get("completion_tokens", counted)
                    trace.token_times_s += [time.perf_counter() - start_s] * bool(chunk.get("choices"))
    except aiohttp.ClientError as error:
        trace.error = type(error).__name__
    if counted != body["max_tokens"] or not trace.token_times_s:
        trace.error = trace.error or "Incomplete"
    else:  # servers may join tokens in a chunk, or add one without any, so their own count decides
        trace.token_times_s = (trace.token_times_s + trace.token_times_s[-1:] * counted)[:counted]
    return trace
