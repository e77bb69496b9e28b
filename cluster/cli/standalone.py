"""The commands that need no running cluster. Each imports its modules when it runs, so that all start quickly."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from moesaic.cluster.cli.options import ConfigFile, Settings
from moesaic.cluster.user_io.byte_sizes import parse_size
from moesaic.cluster.user_io.terminal import invocation, say, warn
from moesaic.cluster.user_io.text_files import write_text
from moesaic.protos.errors import ConfigError


def serve(
    model: Annotated[
        str | None, typer.Argument(help="The model: a Hugging Face id or a folder.", show_default="Granite")
    ] = None,
    config: ConfigFile = None,
    settings: Settings = None,
    ray_address: Annotated[
        str | None, typer.Option(metavar="ADDR", help="Join this Ray cluster instead of starting a private one.")
    ] = None,
    min_nodes: Annotated[
        int, typer.Option(metavar="N", min=0, help="With --ray-address: first wait until N nodes offer CPUs.")
    ] = 0,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return once the cluster is ready, and leave it running.")
    ] = False,
) -> None:
    """Start a cluster, and serve a model until stopped."""
    from moesaic.cluster.cli import serving
    from moesaic.cluster.cli.detach import run_detached
    from moesaic.cluster.config.loader import load_config

    loaded = load_config(config, [*(settings or ()), *([f"model={model}"] if model else ())])
    if min_nodes > 1 and not ray_address:
        raise ConfigError("--min-nodes needs --ray-address: a private Ray has one node")
    if detach:
        raise typer.Exit(run_detached([argument for argument in sys.argv[1:] if argument != "--detach"]))
    serving.serve(loaded, ray_address, min_nodes)


def plan(
    model: Annotated[str, typer.Argument(help="The model: a Hugging Face id, a folder, or a config.json.")],
    hardware: Annotated[
        str,
        typer.Option(
            metavar="NAME|FILE",
            help="A GPU such as H100, or a YAML file that describes a machine.",
            show_default="this machine",
        ),
    ] = "",
    nodes: Annotated[
        int | None, typer.Option(min=1, max=1024, help="The number of identical machines.", show_default="1")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=64, help="The number of GPUs in each machine.", show_default="1")
    ] = None,
    price: Annotated[float | None, typer.Option(min=0, help="The price of one machine, in dollars an hour.")] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=1_000_000, help="How many requests arrive at once.", show_default="32")
    ] = None,
    qps: Annotated[
        float | None, typer.Option(help="Instead of --concurrency: how many requests arrive in a second, at random.")
    ] = None,
    first_token_ms: Annotated[
        float | None, typer.Option(help="A target: 95% of requests get their first token within this time.")
    ] = None,
    between_tokens_ms: Annotated[
        float | None, typer.Option(help="A target: the mean time between a request's tokens is at most this.")
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of each prompt.")] = 128,
    output_tokens: Annotated[int, typer.Option(min=1, help="The length of each answer.")] = 64,
    config: ConfigFile = None,
    settings: Settings = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a config for serve to this new file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Estimate memory, speed and cost from a model's config.json, and choose the groups, workers and nodes."""
    from moesaic.cluster.config.loader import load_config
    from moesaic.cluster.config.schema import or_auto
    from moesaic.cluster.download.model_folder import fetch_config
    from moesaic.cluster.layout.long_prompts import check_long_prompts
    from moesaic.cluster.planning.estimates.model_sizes import ModelSizes
    from moesaic.cluster.planning.estimates.scenario import Workload
    from moesaic.cluster.planning.goals import BurstGoal, TrafficGoal, read_traffic
    from moesaic.cluster.planning.hardware.hardware_file import load_hardware
    from moesaic.cluster.planning.output import report
    from moesaic.cluster.planning.output.config_writer import as_config
    from moesaic.cluster.planning.prefill_pool import as_one_pool
    from moesaic.cluster.planning.search import Search, check_workload

    if output and output.exists():
        raise ConfigError(f"{output} exists, and plan overwrites nothing")
    traffic = read_traffic(qps, first_token_ms, between_tokens_ms)
    if traffic and concurrency:
        raise ConfigError(
            "--concurrency is for requests that arrive at once, and --qps and the latency targets are for those that"
            " arrive at random: give only one kind"
        )
    loaded = load_config(config, [*(settings or ()), f"model={model}"])
    check_long_prompts(loaded)
    if prefill_workers := loaded.prefill.workers:
        loaded = as_one_pool(loaded)
    sizes = ModelSizes.of(fetch_config(model, or_auto(loaded.revision, None)), loaded)
    workload = Workload(concurrency or 32, prompt_tokens, output_tokens)
    check_workload(loaded, sizes, workload)
    machines = load_hardware(hardware, sizes.weights.dtype, loaded.kernels, nodes, gpus, price)
    search = Search(loaded, sizes, machines, workload, TrafficGoal(traffic) if traffic else BurstGoal())
    sizing = report.Sizing(traffic, search.smallest(traffic)) if traffic else None
    try:
        chosen = search.choose(machines.nodes)
    except ConfigError as error:
        if sizing and sizing.smallest:
            raise ConfigError(f"{error}. The target needs {report.describe_smallest(sizing.smallest)}") from None
        raise
    shown = chosen, sizing, prefill_workers
    say(json.dumps(report.figures(*shown), indent=2) if as_json else report.describe(*shown))
    if sizes.spec.vision and loaded.encoder.workers:
        warn("this plan is for text: it leaves out images, and the memory and cores of the encoder pool")
    if output:
        write_text(output, as_config(chosen, prefill_workers))
        if not as_json:
            used_nodes = chosen.scenario.nodes
            ray_flags = f" --ray-address auto --min-nodes {used_nodes}" if used_nodes > 1 else ""
            say(f"\nServe it with: {invocation()} serve --config {shlex.quote(str(output))}{ray_flags}")


def convert(
    model: Annotated[str, typer.Argument(help="The model: a Hugging Face id or a folder.")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder for the copy.")],
    quantization: Annotated[
        Literal["int8", "int4", "mixed"],
        typer.Option(case_sensitive=False, help="The format for the routed experts, or for all of a dense model."),
    ],
    dense: Annotated[
        Literal["int8", "int4"] | None,
        typer.Option(
            case_sensitive=False,
            help="The format for attention, dense MLPs, shared experts and the head.",
            show_default="unquantized, unless mixed",
        ),
    ] = None,
    target_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For mixed: the most that the weights may take, as in 20GiB.")
    ] = None,
    group_size: Annotated[
        int | None,
        typer.Option(min=1, help="How many weights share one scale.", show_default="128 for int8, 64 for int4"),
    ] = None,
    skip_layers: Annotated[str, typer.Option(metavar="LIST", help="Layers to leave unquantized, as in 0,22-23.")] = "",
    calibration: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="For int4 and mixed: sample text, like your requests, on which to tune the rounding.",
            show_default="built-in prose and code",
        ),
    ] = None,
    calibration_tokens: Annotated[int, typer.Option(min=1, help="How many tokens of that text to use.")] = 8192,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a Hugging Face model.")] = None,
) -> None:
    """Copy a checkpoint with its weights quantized."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from moesaic.cluster.convert.options import Options
    from moesaic.cluster.convert.quantize_checkpoint import convert

    try:
        target_bytes = None if target_size is None else parse_size(target_size)
    except ValueError:
        raise ConfigError(f"--target-size takes a size, as in 20GiB, and not '{target_size}'") from None
    bits, dense_bits = ({"int8": 8, "int4": 4}.get(name or "") for name in (quantization, dense))
    options = Options(
        bits, group_size, skip_layers, calibration, calibration_tokens, revision, dense_bits, target_bytes
    )
    convert(model, target, options)
    say(f"Wrote {target}. Serve it with: {invocation()} serve {shlex.quote(str(target))}")
