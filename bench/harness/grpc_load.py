"""Sending a load over gRPC, and what it measured."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from moesaic.router.client import AsyncClient, MoesaicError


@dataclass
class Trace:
    """One request. Times count from the start of the run."""

    due_s: float
    token_times_s: list[float] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class Run:
    traces: list[Trace]
    wall_s: float

    @property
    def errors(self) -> Counter[str]:
        return Counter(trace.error for trace in self.traces if trace.error)

    @property
    def tokens_per_s(self) -> float:
        """Output tokens of the requests that succeeded, over the whole run, prefill included."""
        return sum(len(trace.token_times_s) for trace in self.traces if not trace.error) / self.wall_s


def send(address: str, prompts: Sequence[list[int]], output_tokens: int, due_s: Sequence[float] | None = None) -> Run:
    """Send each prompt when it is due, by default at once. Latencies count from then, even if the sender is late."""

    async def request(client: AsyncClient, prompt: list[int], trace: Trace, start_s: float) -> None:
        await asyncio.sleep(start_s + trace.due_s - time.perf_counter())
        try:
            async for reply in client.stream(prompt, max_tokens=output_tokens, temperature=0, ignore_eos=True):
                trace.token_times_s += [time.perf_counter() - start_s] * len(reply.token_ids)
        except MoesaicError as error:
            trace.error = type(error).__name__

    async def run() -> Run:
        traces = [Trace(due) for due in due_s or [0.0] * len(prompts)]
        async with AsyncClient(address) as client:
            await client.describe()  # connects
            start_s = time.perf_counter()
            await asyncio.gather(*(request(client, *pair, start_s) for pair in zip(prompts, traces, strict=True)))
            return Run(traces, time.perf_counter() - start_s)

    return asyncio.run(run())
