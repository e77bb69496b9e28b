"""The standard workload on Moesaic and on any other OpenAI-compatible servers, with one client and the same prompts.

Start the others first, each with the same model. The servers take turns, so that drift in the machine hits all alike.
"""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from bench.harness.grpc_load import Run
from bench.harness.machine_limits import Limits
from bench.harness.openai_client import send
from bench.harness.workload import OUTPUT_TOKENS, PROMPT_TOKENS, Prompts
from bench.serving import TOPOLOGIES, Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model

# Of the best peer's tokens/s, by concurrency.
TARGETS = {"colocated": {1: 1.3, 8: 1.35, 32: 1.8}, "default": {1: 1.0, 8: 1.1, 32: 1.5}}
LONG_PROMPT_TOKENS, LONG_OUTPUT_TOKENS, FIRST_TOKEN_TARGET = 4096, 32, 1.5
OUTRUN = 1.5

Figures = dict[str, float]  # by server


def take_turns(urls: dict[str, str], batches: list[list[list[int]]], output_tokens: int) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {name: [] for name in urls}
    for turn, batch in enumerate(batches):
        for name in reversed(urls) if turn % 2 else urls:
            if turn and is_outrun(name, runs):
                continue
            runs[name].append(run := send(urls[name], batch, output_tokens))
            if run.errors:
                sys.exit(f"error: requests to {name} failed: {dict(run.errors)}")
            print(f"  {name}: {len(batch)} x {len(batch[0])} tokens in {run.wall_s:.1f} s", file=sys.stderr)
    return runs


def is_outrun(name: str, runs: dict[str, list[Run]]) -> bool:
    """A peer that is far behind another peer cannot be the best one, so it runs only once."""
    own = runs[name][0]
    return name not in TOPOLOGIES and any(
        own.wall_s > OUTRUN * other.wall_s and (len(own.traces) > 1 or decode_rate(own) < decode_rate(other))
        for peer, (other, *_) in runs.items()
        if peer not in TOPOLOGIES
    )


def medians(runs: dict[str, list[Run]], figure: Callable[[Run], float]) -> Figures:
    return {name: statistics.median(map(figure, own)) for name, own in runs.items()}


def first_token_s(run: Run) -> float:
    return run.traces[0].token_times_s[0]


def decode_rate(run: Run) -> float:
    times_s = run.traces[0].token_times_s
    return (len(times_s) - 1) / (times_s[-1] - times_s[0])


class Table:
    def __init__(self, servers: list[str]) -> None:
        self.misses: list[str] = []
        self.lines: list[str] = []
        self._add(["", *servers, "limit", *(f"{name} / best peer" for name in TOPOLOGIES)])
        self._add(["---"] * (len(servers) + 2 + len(TOPOLOGIES)))

    def row(
        self, label: str, figures: Figures, targets: Figures, limit: float = 0, lower_is_better: bool = False
    ) -> None:
        speeds = {name: 1 / figure if lower_is_better else figure for name, figure in figures.items()}
        best = max((speed for name, speed in speeds.items() if name not in TOPOLOGIES), default=0)
        ratios = {name: speeds[name] / best for name in TOPOLOGIES if best}
        cells = [*(f"{figure:.1f}" for figure in figures.values()), f"{limit:.1f}" if limit else ""]
        self._add([label, *cells, *(f"{ratio:.2f}" for ratio in ratios.values())])
        self.misses += [f"{n} at {label}: {r:.2f} of {targets[n]}" for n, r in ratios.items() if r < targets.get(n, 0)]

    def _add(self, cells: list[str]) -> None:
        self.lines.append(f"| {' | '.join(cells)} |")
        print(self.lines[-1], flush=True)


def plot(rates: dict[int, Figures], limits: dict[int, float], path: Path) -> None:
    figure = Figure(figsize=(3 * len(rates), 2.8), layout="constrained")
    for axes, (concurrency, own) in zip(figure.subplots(1, len(rates), squeeze=False)[0], rates.items(), strict=True):
        colours = ["tab:blue" if name in TOPOLOGIES else "tab:gray" for name in own]
        axes.bar_label(axes.bar(list(own), list(own.values()), color=colours), fmt="%.1f")
        axes.axhline(limits[concurrency], color="black", linestyle=":", label="the machine's limit")
        axes.set(title=f"C={concurrency}", ylabel="tokens/s")
        axes.tick_params(axis="x", labelsize=8)
        axes.margins(y=0.25)
    figure.axes[0].legend(loc="upper right", fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL", help="the URL ends in /v1")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--concurrency", type=int, nargs="*", default=[1, 8, 32])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--long-repeats", type=int, default=3, help=f"of a {LONG_PROMPT_TOKENS}-token prompt")
    parser.add_argument("--out", type=Path, default=Path("build"), help="the folder for comparison.md and .png")
    arguments = parser.parse_args()
    if not all("=http" in peer for peer in arguments.peer):
        parser.error("--peer takes NAME=URL, such as vLLM=http://127.0.0.1:8101/v1")
    model = fetch_model(arguments.model)
    prompts, rates, ceilings = Prompts(model.folder), {}, {}  # unseeded: a peer may have cached an earlier run's

    with contextlib.ExitStack() as stack:
        urls = {}
        for name, settings in TOPOLOGIES.items():
            serving = stack.enter_context(Serving(str(model.folder), settings=settings)).wait_until_ready()
            urls[name] = f"{serving.http_url}/v1"
            print(f"{name} starts in {serving.start_up_s:.1f} s")
        urls |= dict(peer.split("=", 1) for peer in arguments.peer)
        take_turns(urls, [prompts.take(2)], 4)  # warms up
        limits = Limits.measure()
        table = Table(list(urls))
        for count in arguments.concurrency:
            runs = take_turns(urls, [prompts.take(count) for _ in range(arguments.repeats)], OUTPUT_TOKENS)
            rates[count] = medians(runs, lambda run: run.tokens_per_s)
            limits = limits.or_better(Limits.measure())  # one reading may fall in a slow moment
            ceilings[count] = limits.tokens_per_s(model, count, PROMPT_TOKENS, OUTPUT_TOKENS)
            targets = {name: own.get(count, 0) for name, own in TARGETS.items()}
            table.row(f"C={count}, tokens/s", rates[count], targets, ceilings[count])
        if arguments.long_repeats:
            long_prompts = Prompts(model.folder, LONG_PROMPT_TOKENS).take(arguments.long_repeats)
            runs = take_turns(urls, [[prompt] for prompt in long_prompts], LONG_OUTPUT_TOKENS)
            sooner, no_slower = dict.fromkeys(TOPOLOGIES, FIRST_TOKEN_TARGET), dict.fromkeys(TOPOLOGIES, 1.0)
            table.row("long prompt, s to the first token", medians(runs, first_token_s), sooner, lower_is_better=True)
            table.row("long prompt, tokens/s after it", medians(runs, decode_rate), no_slower)

    print(about := f"\nLimits: {limits.bytes_per_s / 1e9:.1f} GB/s, {limits.flops_per_s / 1e9:.0f} GFLOP/s.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "comparison.md").write_text("\n".join([*table.lines, about, ""]))
    if rates:
        plot(rates, ceilings, arguments.out / "comparison.png")
    if table.misses:
        sys.exit(f"\nMissed: {'; '.join(table.misses)}.")


if __name__ == "__main__":
    main()
