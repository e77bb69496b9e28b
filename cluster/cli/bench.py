"""The command that measures a server under load."""

import enum
import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moesaic.cluster.batch.input_lines import parse_object
from moesaic.cluster.cli.options import ApiKey
from moesaic.cluster.load import workloads
from moesaic.cluster.load.prompts import PromptWriter, new_seed
from moesaic.cluster.load.traces import read_trace
from moesaic.cluster.load.workloads import MAX_REQUESTS, Workload
from moesaic.cluster.user_io.terminal import say, warn
from moesaic.protos.errors import ConfigError, MoesaicError

if TYPE_CHECKING:
    from moesaic.cluster.load.bodies import Bodies
    from moesaic.cluster.load.runner import Run
    from moesaic.cluster.load.server import Outcome, Target

_DEFAULT_TARGETS_MS = {"ttft_ms": 2000.0, "tpot_ms": 100.0}
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class Api(enum.StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"


def _positive(value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and value > 0):
        raise typer.BadParameter("it must be a number above 0")
    return value


def _option(panel: str, metavar: str, text: str, default: str | bool = True, **more: Any) -> Any:
    return typer.Option(rich_help_panel=panel, metavar=metavar, help=text, show_default=default, **more)


def _number(panel: str, metavar: str, text: str, default: str | bool = True) -> Any:
    return _option(panel, metavar, text, default, callback=_positive)


def bench(
    url: Annotated[str, typer.Option(help="The server's API, up to its /v1.")] = "http://127.0.0.1:8000/v1",
    model: Annotated[str | None, typer.Option(help="The model to ask for.", show_default="the server's first")] = None,
    api_key: ApiKey = None,
    tls_ca: Annotated[Path | None, typer.Option(metavar="FILE", help="Trust the CA certificates in FILE.")] = None,
    timeout_s: Annotated[float, _number("Options", "S", "The longest that one request may take.")] = 600,
    file: Annotated[Path | None, _option("Requests", "FILE", "Send these requests, in OpenAI's batch format.")] = None,
    trace: Annotated[
        Path | None, _option("Requests", "FILE", "Replay an Azure (CSV) or Mooncake (JSONL) trace.")
    ] = None,
    requests: Annotated[
        int | None, _option("Requests", "N", "How many to send.", "64, or all of a file", min=1, max=MAX_REQUESTS)
    ] = None,
    prompt_tokens: Annotated[str | None, _option("Requests", "N[-M]", "The length of made-up prompts.", "128")] = None,
    output_tokens: Annotated[str | None, _option("Requests", "N[-M]", "The length of their answers.", "64")] = None,
    prefix_tokens: Annotated[int | None, _option("Requests", "N", "How many first tokens they share.", min=0)] = None,
    api: Annotated[
        Api | None, _option("Requests", "chat|completions", "The route for made-up prompts.", "chat")
    ] = None,
    body: Annotated[
        str, _option("Requests", "JSON", "Fields to set in each request. A null removes one.", False)
    ] = "{}",
    seed: Annotated[int | None, _option("Requests", "N", "The same seed gives the same prompts.", "a new one")] = None,
    concurrency: Annotated[
        int | None, _option("Pace", "N", "The most requests at once.", "8, or no limit with --rate or --trace", min=1)
    ] = None,
    rate: Annotated[float | None, _number("Pace", "PER_S", "Let requests arrive at random, at this mean rate.")] = None,
    speed: Annotated[float | None, _number("Pace", "FACTOR", "Replay the trace this many times as fast.", "1")] = None,
    target_ttft_ms: Annotated[float | None, _number("Results", "MS", "A target for the time to first token.")] = None,
    target_tpot_ms: Annotated[float | None, _number("Results", "MS", "A target for the time per token.")] = None,
    target_e2e_ms: Annotated[float | None, _number("Results", "MS", "A target for a whole request.")] = None,
    plot: Annotated[Path | None, _option("Results", "FILE", "Draw the run in a .png, .svg or .pdf file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", rich_help_panel="Results", help="Print JSON.")] = False,
) -> None:
    """Measure the latency and throughput of this or any OpenAI-compatible server."""
    from moesaic.cluster.load.bodies import Bodies
    from moesaic.cluster.load.report import describe
    from moesaic.cluster.load.server import Target
    from moesaic.cluster.load.summary import summarize

    lengths = {"prompt-tokens": prompt_tokens, "output-tokens": output_tokens, "prefix-tokens": prefix_tokens}
    if file:
        _refuse("with --file", lengths | {"trace": trace, "api": api})
    if trace:
        _refuse("with --trace", lengths | {"rate": rate})
    else:
        _refuse("without --trace", {"speed": speed})
    overrides, error = parse_object(body)
    if error:
        raise ConfigError(f"--body is wrong: {error}")
    if plot:
        _check_plot_path(plot)

    if trace:
        times_s, shapes = read_trace(trace, requests)
        workload = Workload(shapes, [time_s / (speed or 1) for time_s in times_s], concurrency)
    elif file:
        workload = workloads.paced(workloads.file_requests(file, requests), rate, concurrency, seed or 0)
    else:
        prompts = workloads.parse_lengths("128" if prompt_tokens is None else prompt_tokens, "--prompt-tokens")
        outputs = workloads.parse_lengths("64" if output_tokens is None else output_tokens, "--output-tokens")
        shapes = workloads.synthetic_shapes(requests or 64, prompts, outputs, prefix_tokens or 0, seed or 0)
        workload = workloads.paced(shapes, rate, concurrency, seed or 0)

    writer = PromptWriter(new_seed() if seed is None else seed)
    bodies = Bodies(model, api != Api.COMPLETIONS, ({"model": model} if model else {}) | overrides, writer)
    run = _run_with_progress(Target(url, api_key, tls_ca, timeout_s), workload, bodies)
    targets = {"ttft_ms": target_ttft_ms, "tpot_ms": target_tpot_ms, "e2e_ms": target_e2e_ms}
    summary = summarize(run, {name: most for name, most in targets.items() if most} or _DEFAULT_TARGETS_MS)
    say(json.dumps(summary, indent=2) if as_json else describe(summary))
    for warning in summary["warnings"]:
        warn(warning)
    if plot:
        from moesaic.cluster.load.plot import draw

        draw(run, summary, plot)
    if all(outcome.error for outcome in run.outcomes):
        raise MoesaicError(f"every request failed: {next(iter(summary['all']['errors']))}")
    if run.is_interrupted:
        raise typer.Exit(130)


def _refuse(when: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None:
            raise ConfigError(f"--{name} cannot be used {when}")


def _check_plot_path(path: Path) -> None:
    """A mistake here should not show only after a long run."""
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ConfigError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"cannot write to {path}")


def _run_with_progress(target: "Target", workload: Workload, bodies: "Bodies") -> "Run":
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    from moesaic.cluster.load.runner import run_load

    console = Console(stderr=True)
    columns = [*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[failed]} failed")]
    bar = Progress(*columns, console=console, refresh_per_second=2, transient=True, disable=not console.is_terminal)
    task = bar.add_task("Requests", total=len(workload.requests), failed=0)

    def on_end(outcome: "Outcome") -> None:
        bar.update(task, advance=1, failed=bar.tasks[0].fields["failed"] + (1 if outcome.error else 0))

    with bar:
        return run_load(target, workload, bodies, on_end)
