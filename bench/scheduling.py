"""Queue times under the fair and the learned policy, on Azure's two traces: simulated, and briefly on real processes.

The policy's constants were chosen on the first half of the traces, so only the second half is reported.
"""

import argparse
import asyncio
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.chaos.tiny import write_tiny_granite
from bench.harness.misses import exit_if_missed
from bench.harness.queue_model import Policy, Request, queue_times, step_s_for_load
from bench.paced import STEP_S, paced_serving
from moesaic.cluster.load.traces import read_trace
from moesaic.router.client import AsyncClient
from moesaic.router.text.tokenizer import Tokenizer

LOAD = 0.7
MOST_MEAN, MOST_P99 = 0.6, 2.0  # times those of first come, first served
SHAPES = [(2, 8), (1, 16), (4, 8), (4, 16)]  # workers and their places. The exit status goes by the first.
_POLICIES: list[Policy] = ["first come", "fair", "learned", "lengths known"]
_REAL_REQUESTS, _REAL_WORKERS, _REAL_PLACES = 900, 2, 4
_REAL_SCALE = 20  # lengths are divided by this
_OPENING_TOKENS = 64


def simulate(requests: Sequence[Request]) -> list[str]:
    misses = []
    print("workers x places  policy         mean s  p99 s  longest s  mean and p99 as shares of the first's")
    for workers, places in SHAPES:
        step_s = step_s_for_load(requests, workers * places, LOAD)
        figures = {policy: _figures(queue_times(requests, policy, workers, places, step_s)) for policy in _POLICIES}
        for policy, own in figures.items():
            mean, p99, _ = own / figures["first come"]
            seconds = f"{own[0]:7.2f} {own[1]:6.1f} {own[2]:10.1f}"
            print(f"{workers:>7} x {places:<6}  {policy:<13} {seconds}  {mean:.2f}  {p99:.2f}")
            if policy == "learned" and (workers, places) == SHAPES[0] and (mean > MOST_MEAN or p99 > MOST_P99):
                misses.append(f"the mean is {mean:.2f} and the p99 {p99:.2f} of first come, first served")
    return misses


def run_for_real(requests: Sequence[Request]) -> list[str]:
    """Paced workers on a tiny model. Each answer ends by itself, so that `max_tokens` does not give its length away."""
    middle = max(range(0, len(requests) - _REAL_REQUESTS, 100), key=lambda first: _mixture(requests, first))
    chosen = requests[middle : middle + _REAL_REQUESTS]
    busy_s = sum(_scaled(own.output_tokens) + 1 for own in chosen) * STEP_S
    stretch = busy_s / (LOAD * _REAL_WORKERS * _REAL_PLACES) / (chosen[-1].arrived_s - chosen[0].arrived_s)
    timed = [own._replace(arrived_s=(own.arrived_s - chosen[0].arrived_s) * stretch) for own in chosen]
    means = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = write_tiny_granite(Path(temporary, "model"), num_hidden_layers=1)
        for policy in ("fair", "learned"):
            settings = {"attention.workers": _REAL_WORKERS, "attention.max_running": _REAL_PLACES}
            with paced_serving(str(folder), settings | {"router.scheduling": policy}) as serving:
                replay = _replay(serving.wait_until_ready().address, timed, min(Tokenizer(folder).eos_ids))
                means[policy], p99, longest = _figures(asyncio.run(replay))
            print(f"real, {policy}: first token after {means[policy]:.2f} s, p99 {p99:.2f} s, longest {longest:.2f} s")
    return ["on real processes, the learned policy is no better"] if means["learned"] >= means["fair"] else []


def _mixture(requests: Sequence[Request], first: int) -> int:
    """The requests of the rarer service in a stretch. One with a single service would leave little to reorder."""
    chats = sum(own.is_chat for own in requests[first : first + _REAL_REQUESTS])
    return min(chats, _REAL_REQUESTS - chats)


def _scaled(tokens: int) -> int:
    return max(tokens // _REAL_SCALE, 1)


async def _replay(address: str, requests: Sequence[Request], eos_id: int) -> list[float]:
    async def first_token_s(number: int, request: Request) -> float:
        await asyncio.sleep(request.arrived_s)
        opening = [100 + request.is_chat] * _OPENING_TOKENS  # each service has its own system prompt
        prompt = opening + random.Random(number).choices(range(1000), k=_scaled(request.prompt_tokens))
        replies = client.stream(
            prompt, max_tokens=200, min_tokens=_scaled(request.output_tokens), logit_bias={eos_id: 100}
        )
        started_s = time.perf_counter()
        return min([time.perf_counter() async for _ in replies]) - started_s

    async with AsyncClient(address) as client:
        return await asyncio.gather(*(first_token_s(*own) for own in enumerate(requests)))


def _figures(waits: Sequence[float]) -> np.ndarray:
    return np.array([np.mean(waits), np.percentile(waits, 99), max(waits)])


def _second_half(code: Path, conversation: Path, code_offset_s: float) -> list[Request]:
    requests = []
    for path, is_chat, offset_s in ((code, False, code_offset_s), (conversation, True, 0.0)):
        arrivals = zip(*read_trace(path, None), strict=True)
        requests += [Request(offset_s + at_s, is_chat, own.prompt_tokens, own.output_tokens) for at_s, own in arrivals]
    requests.sort()
    return [own for own in requests if own.arrived_s >= requests[-1].arrived_s / 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("code", type=Path, help="AzureLLMInferenceTrace_code.csv")
    parser.add_argument("conversation", type=Path, help="AzureLLMInferenceTrace_conv.csv")
    parser.add_argument("--code-offset-s", type=float, default=77.3, help="how much later the first trace begins")
    parser.add_argument("--only", choices=["simulated", "real"])
    arguments = parser.parse_args()
    requests = _second_half(arguments.code, arguments.conversation, arguments.code_offset_s)
    misses = [] if arguments.only == "real" else simulate(requests)
    exit_if_missed(misses + ([] if arguments.only == "simulated" else run_for_real(requests)))


if __name__ == "__main__":
    main()
