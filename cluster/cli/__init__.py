"""The `moesaic` command."""

import sys
from typing import Annotated

import typer

from moesaic.cluster.cli.admin import autoscale, scale, status, stop, trace
from moesaic.cluster.cli.bench import bench
from moesaic.cluster.cli.deploying import deploy, undeploy
from moesaic.cluster.cli.inference import batch, chat, generate
from moesaic.cluster.cli.reloading import config, reload
from moesaic.cluster.cli.standalone import convert, plan, serve
from moesaic.cluster.user_io.terminal import say
from moesaic.protos.errors import MoesaicError
from moesaic.protos.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    serve,
    plan,
    convert,
    generate,
    chat,
    batch,
    bench,
    status,
    trace,
    scale,
    autoscale,
    deploy,
    undeploy,
    reload,
    config,
    stop,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        say(f"moesaic {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serve mixture-of-experts language models from a Ray cluster."""


def main() -> None:
    try:
        app(prog_name="moesaic")
    except MoesaicError as error:
        sys.exit(f"error: {error}")
