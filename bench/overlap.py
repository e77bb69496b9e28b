"""How much of the transfer time is hidden, in a prefill and in a decode, between two test hosts on a slow link.

It needs root. With --shm, it compares `auto` with each fixed number of micro-batches on one host instead.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.harness.bare_workers import (
    EXPERT_ID,
    ExpertProcess,
    attention_settings,
    new_job,
    run_steps,
    sole_holder,
    worker_settings,
)
from bench.harness.network_namespaces import Host, make_hosts
from bench.harness.workload import Prompts
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.protos.contracts.settings import MAX_MICRO_BATCHES
from moesaic.protos.worker_pb2 import Span
from moesaic.workers.attention.execution.build_runner import build_runner
from moesaic.workers.attention.execution.micro_batches import MicroBatchPolicy
from moesaic.workers.device import open_model_and_kernels
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.exchange.remote_experts import RemoteExperts
from moesaic.workers.exchange.timeline import Timeline
from moesaic.workers.models.decoder import Decoder

TOKENS, STREAMS, STREAM_PROMPT_TOKENS = 512, 32, 16
REPEATS = {"prefill": 5, "decode": 21}
LEAST_HIDDEN = {"prefill": 0.9, "decode": 0.7}
PAIRS, MOST_LOSS = 10, 0.05

Setting = int | MicroBatchPolicy
Step = Callable[[Setting], float]  # runs one step, and returns its seconds


class Driver:
    """An attention worker's runner, linked to one expert worker."""

    def __init__(self, folder: Path, peer: ExpertProcess) -> None:
        self.peer = peer
        settings = worker_settings(folder, "cpu")
        model, kernels = open_model_and_kernels(settings)
        self.spec, self.timeline, self._prompts = model.spec, Timeline(settings.id), Prompts(folder, TOKENS, seed=0)
        peers, end = {EXPERT_ID: peer.address}, LinkEnd.of(model, settings, kernels)
        self.experts = RemoteExperts(peers, sole_holder(folder), end, kernels, TOKENS, timeline=self.timeline)
        decoder = Decoder(model, kernels, 2 * TOKENS)
        self._runner = build_runner(decoder, self.experts, attention_settings(kv_cache_bytes=512 << 20), self.timeline)

    def seconds(
        self, setting: Setting, sequences: int = 1, prompt_tokens: int = TOKENS, output_tokens: int = 1
    ) -> float:
        self._runner.forward.micro_batches = setting
        jobs = [new_job(p[:prompt_tokens], max_tokens=output_tokens) for p in self._prompts.take(sequences)]
        start_s = time.perf_counter()
        list(run_steps(self._runner, jobs))
        return time.perf_counter() - start_s

    def start_decoding(self) -> Step:
        """Prefill the streams, and return a function that times their next step."""
        prompts = [prompt[:STREAM_PROMPT_TOKENS] for prompt in self._prompts.take(STREAMS)]
        steps = run_steps(self._runner, [new_job(prompt, max_tokens=TOKENS) for prompt in prompts])
        next(steps)

        def step_s(setting: Setting) -> float:
            self._runner.forward.micro_batches = setting
            start_s = time.perf_counter()
            next(steps)
            return time.perf_counter() - start_s

        return step_s

    def spans(self, setting: Setting) -> list[Span]:
        self.timeline.is_on = True
        self.seconds(setting)
        self.timeline.is_on = False
        return self.timeline.take()


@contextlib.contextmanager
def driving(host: Host | None) -> Iterator[Driver]:
    folder = fetch_model(DEFAULT_MODEL).folder
    with ExpertProcess(folder, "cpu", host) as peer:
        driver = Driver(folder, peer)
        with contextlib.closing(driver.experts):
            print(f"The link is {driver.experts.links[0].description}.")
            driver.seconds(1)  # warms up
            yield driver


def across_hosts(own: Host, other: Host, picture: Path) -> bool:
    with driving(other) as driver:
        spec = driver.spec
        moved_bytes = TOKENS * spec.moe_layer_count * (1 + spec.top_k) * spec.width * 2
        rate = moved_bytes / driver.seconds(1)
        print(f"The limit is {rate / 1e6:.0f} MB/s, at which a prefill's transfers take as long as its computation.")

        def timed(step: Step, setting: Setting, bytes_per_s: float | None, whole: bool = False) -> float:
            for host in (own, other):
                host.limit(bytes_per_s)
            driver.peer.send_replies_whole(whole)
            return step(setting)

        def measure(name: str, step: Step, tokens: int) -> tuple[bool, int]:
            """Whether the target is met, and the number of micro-batches that `auto` chose."""
            auto = MicroBatchPolicy(MAX_MICRO_BATCHES, shares_cores=False)
            for _ in range(MAX_MICRO_BATCHES):
                timed(step, auto, rate)
            rounds = [
                (timed(step, 1, rate, whole=True), timed(step, 1, None), timed(step, auto, rate))
                for _ in range(REPEATS[name])
            ]
            shares = sorted((serial - overlapped) / (serial - free) for serial, free, overlapped in rounds)
            serial_s, free_s, overlapped_s = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{name}: unlimited {free_s:.3f} s, with no overlap {serial_s:.3f} s, with overlap {overlapped_s:.3f} s"
                f" ({auto.choose(tokens)} micro-batches). {statistics.median(shares):.0%} of the transfer time is"
                f" hidden ({shares[0]:.0%} to {shares[-1]:.0%}).",
                flush=True,
            )
            return statistics.median(shares) >= LEAST_HIDDEN[name], auto.choose(tokens)

        is_met, count = measure("prefill", driver.seconds, TOKENS)
        overlapped = driver.spans(count)
        driver.peer.send_replies_whole(True)
        draw({"no overlap": driver.spans(1), f"{count} micro-batches, and replies in parts": overlapped}, picture)
        return measure("decode", driver.start_decoding(), STREAMS)[0] and is_met


def draw(steps: dict[str, list[Span]], path: Path, layers: range = range(8, 11)) -> None:
    figure, colours = Figure(figsize=(9, 3.4), layout="constrained"), colormaps["tab10"]
    tracks = {"attention": "attention", "send": "link", "receive": "link", "experts": "experts"}
    for axes, (title, spans) in zip(figure.subplots(len(steps), sharex=True), steps.items(), strict=True):
        shown = [span for span in spans if span.layer in layers]
        origin_ns = min(span.start_ns for span in shown)
        for span in sorted(shown, key=lambda span: list(tracks).index(span.name)):
            start_ms, length_ms = (span.start_ns - origin_ns) / 1e6, (span.end_ns - span.start_ns) / 1e6
            axes.barh(tracks[span.name], length_ms, left=start_ms, color=colours(span.micro_batch), edgecolor="white")
        axes.set_title(title, loc="left", fontsize=10)
        axes.invert_yaxis()
    axes.set_xlabel(f"ms, for {len(layers)} layers of a {TOKENS}-token step")
    axes.legend(
        handles=[Patch(color=colours(i), label=f"micro-batch {i}") for i in range(MAX_MICRO_BATCHES)], fontsize=7
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def on_one_host() -> bool:
    settings: dict[str, Setting] = {
        "auto": MicroBatchPolicy(MAX_MICRO_BATCHES, shares_cores=True),
        "1": 1,
        "2": 2,
        "4": 4,
    }
    with driving(None) as driver:
        rounds = [
            {name: driver.seconds(settings[name], 4, 24, 6) for name in (reversed(settings) if turn % 2 else settings)}
            for turn in range(PAIRS)
        ]
    ratios = {name: statistics.median(times["auto"] / times[name] for times in rounds) for name in list(settings)[1:]}
    print(
        f"auto's time over each fixed count's, the median of {PAIRS} pairs:",
        *(f"{n}: {r:.3f}" for n, r in ratios.items()),
    )
    return max(ratios.values()) <= 1 + MOST_LOSS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shm", action="store_true")
    parser.add_argument("--picture", type=Path, default=Path("build/overlap.png"))
    parser.add_argument("--hosts", type=json.loads, help=argparse.SUPPRESS)  # set once it runs on the first of them
    arguments = parser.parse_args()
    if arguments.shm or arguments.hosts:
        hosts = [Host(**host) for host in arguments.hosts or ()]
        if not (on_one_host() if arguments.shm else across_hosts(hosts[0], hosts[1], arguments.picture)):
            sys.exit("The target is missed.")
        return
    fetch_model(DEFAULT_MODEL)  # the hosts reach no hub
    with make_hosts(2) as hosts:
        again = [sys.executable, "-m", "bench.overlap", *sys.argv[1:], "--hosts", json.dumps(list(map(vars, hosts)))]
        sys.exit(subprocess.run(hosts[0].command(*again)).returncode)


if __name__ == "__main__":
    main()
