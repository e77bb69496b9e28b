"""A picture of a run: how its latencies were spread, and how the run went over time."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from moesaic.cluster.load.report import LATENCY_NAMES
from moesaic.cluster.load.runner import Run
from moesaic.cluster.load.server import Outcome
from moesaic.cluster.load.summary import LATENCIES_MS, Json, by_deployment, latencies_ms
from moesaic.protos.errors import ConfigError
from moesaic.protos.wording import counted

_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c564b", "#999933", "#332288", "#888888")
_FAILED_COLOR = "#d00000"
_BINS = 40
_STYLE = {
    "text.parse_math": False,  # names come from the server
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
}


def draw(run: Run, summary: Json, path: Path) -> None:
    groups = by_deployment(run.outcomes) or {"succeeded": run.outcomes}
    served = {name: [outcome for outcome in outcomes if not outcome.error] for name, outcomes in groups.items()}
    colored = [(name, own, color) for (name, own), color in zip(served.items(), _COLORS, strict=False) if own]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(13, 7.5), layout="constrained")
        spreads, courses = figure.subplots(2, 3)
        for axes, name in zip(spreads, ("ttft_ms", "tpot_ms", "e2e_ms"), strict=True):
            _draw_spread(axes, name, colored, summary["targets"].get(name))
        _draw_first_tokens(courses[0], run, colored, summary["targets"].get("ttft_ms"))
        _draw_throughput(courses[1], run, colored)
        _draw_open_requests(courses[2], run)
        for axes in courses:
            axes.set_xlim(-0.02 * summary["duration_s"], 1.02 * summary["duration_s"])
            axes.set_ylim(bottom=0)
        labels: dict[str, Artist] = {}
        for axes in (courses[0], *spreads):
            labels |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        figure.legend(list(labels.values()), list(labels), loc="outside lower center", ncols=5, frameon=False)
        figure.suptitle(_title(summary))
        try:
            figure.savefig(path, dpi=110)
        except OSError as error:
            raise ConfigError(f"cannot write to {path}: {error.strerror}") from None


_Groups = list[tuple[str, list[Outcome], str]]  # each deployment's name, its requests that succeeded, and its color


def _title(summary: Json) -> str:
    figures = summary["all"]
    return (
        f"{(summary['model'] or summary['url'])[-80:]}\n"
        f"{counted(figures['requests'], 'request')}, {figures['failed']:,} failed, "
        f"{figures['output_tokens_per_s']:,.1f} output tokens/s, "
        f"{figures['within_targets']['share']:.1%} of the requests within the targets"
        + ("" if summary["client"]["kept_up"] else " (the client could not keep up)")
    )


def _draw_spread(axes: Axes, name: str, groups: _Groups, target_ms: float | None) -> None:
    for _, outcomes, color in groups:
        if values := sorted(latencies_ms(outcomes, name)):
            axes.step([values[0], *values], np.linspace(0, 100, len(values) + 1), where="post", color=color)
    if target_ms and target_ms < 3 * axes.get_xlim()[1]:  # a far target would squeeze the curves
        axes.axvline(target_ms, color="black", linestyle="--", linewidth=1, label="target")
    axes.set(xlabel=f"{LATENCY_NAMES[name]} (ms)", ylabel="requests at or below (%)", ylim=(0, 102))
    axes.set_xlim(left=0)


def _draw_first_tokens(axes: Axes, run: Run, groups: _Groups, target_ms: float | None) -> None:
    for name, outcomes, color in groups:
        arrivals_s = [outcome.due_s - run.start_s for outcome in outcomes]
        axes.scatter(arrivals_s, latencies_ms(outcomes, "ttft_ms"), 12, color, label=name[-40:], rasterized=True)
    if failed := [outcome for outcome in run.outcomes if outcome.error]:
        arrivals_s = [outcome.due_s - run.start_s for outcome in failed]
        waits_ms = [LATENCIES_MS["e2e_ms"](outcome) or 0 for outcome in failed]
        label = "failed, after this long"
        axes.scatter(arrivals_s, waits_ms, 24, _FAILED_COLOR, marker="x", label=label, clip_on=False, rasterized=True)
    if target_ms and target_ms < 3 * axes.get_ylim()[1]:
        axes.axhline(target_ms, color="black", linestyle="--", linewidth=1, label="target")
    axes.set(xlabel="arrival (s)", ylabel="time to first token (ms)")


def _draw_throughput(axes: Axes, run: Run, groups: _Groups) -> None:
    """An answer's tokens are spread evenly from its first to its last. The deployments are stacked."""
    edges_s = np.linspace(run.start_s, run.end_s, _BINS + 1)
    below = np.zeros(_BINS)
    for _, outcomes, color in groups:
        first_s, last_s, tokens = np.array([(o.first_s, o.last_s, o.output_tokens) for o in outcomes], float).T
        spans_s = np.maximum(last_s - first_s, 1e-9)
        made = [np.sum(tokens * np.clip((edge_s - first_s) / spans_s, 0, 1)) for edge_s in edges_s]
        above = below + np.diff(made) / np.diff(edges_s)
        axes.stairs(above, edges_s - run.start_s, baseline=below, fill=True, color=color)
        below = above
    axes.set(xlabel="time (s)", ylabel="output tokens/s")


def _draw_open_requests(axes: Axes, run: Run) -> None:
    changes = sorted([(o.due_s, 1) for o in run.outcomes] + [(o.last_s, -1) for o in run.outcomes])
    times_s, steps = np.array(changes).T
    axes.step(times_s - run.start_s, np.cumsum(steps), where="post", color="#444444", linewidth=1)
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set(xlabel="time (s)", ylabel="open requests")
