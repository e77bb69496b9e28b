"""The commands that operate a running cluster, through its `Admin` service."""

import contextlib
import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from google.protobuf.json_format import MessageToDict

from moesaic.cluster.cli.following import follow
from moesaic.cluster.cli.options import with_client
from moesaic.cluster.cli.reports.status_text import (
    describe_scaling,
    describe_status,
    describe_unsettled,
    describe_workers,
    of_deployment,
)
from moesaic.cluster.user_io.terminal import say
from moesaic.cluster.user_io.text_files import write_text
from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.contracts.settings import MAX_GROUPS, MAX_WORKERS
from moesaic.protos.errors import DeadlineExceededError, MoesaicError, UnavailableError
from moesaic.router.client import Client

_STOP_TIMEOUT_S = 60
_WATCH_S = 1

Size = Annotated[int | None, typer.Option(metavar="N", min=0, max=MAX_WORKERS, help="A number of workers in a group.")]
Deployment = Annotated[
    str, typer.Option(metavar="ID", help="A deployment's id or name.", show_default="the first model's")
]
GroupCount = Annotated[int | None, typer.Option(metavar="N", min=1, max=MAX_GROUPS, help="A number of groups.")]


@with_client
def status(
    client: Client,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show it anew each second, until Ctrl-C.")] = False,
) -> None:
    """Show a cluster's workers and load."""
    if not watch:
        say(_as_json(client.status(), 2) if as_json else describe_status(client.status()))
        return
    with contextlib.suppress(KeyboardInterrupt):
        while True:  # even across a restart of the cluster
            try:
                text = _as_json(client.status(), None) if as_json else describe_status(client.status())
            except (UnavailableError, DeadlineExceededError) as error:
                text = json.dumps({"ready": False, "workers": [], "error": str(error)}) if as_json else str(error)
            start = "\x1b[H\x1b[J" if sys.stdout.isatty() else "\n"
            say(text if as_json else f"{start}{time.strftime('%H:%M:%S')}  {text}")
            time.sleep(_WATCH_S)


def _as_json(reply: StatusReply, indent: int | None) -> str:
    fields = MessageToDict(reply, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
    return json.dumps(fields, indent=indent)


@with_client
def trace(
    client: Client,
    target: Annotated[Path, typer.Argument(metavar="OUT.json", help="Where to write it.")] = Path("moesaic-trace.json"),
    steps: Annotated[int, typer.Option(help="How many steps to record, of each attention worker.")] = 3,
    wait_s: Annotated[float, typer.Option(help="How long to wait for them.")] = 10,
    deployment: Deployment = "",
) -> None:
    """Record a few steps as a timeline across the workers."""
    write_text(target, client.trace(steps, wait_s, deployment=deployment))
    say(f"Wrote {target}. Open it at https://ui.perfetto.dev")


@with_client
def scale(
    client: Client,
    attention: Size = None,
    experts: Size = None,
    prefill: Size = None,
    encoder: Size = None,
    groups: GroupCount = None,
    wait: Annotated[bool, typer.Option(help="Return only once the cluster has that size.")] = True,
    deployment: Deployment = "",
) -> None:
    """Resize any pool, or change the number of groups, while the cluster serves."""
    client.scale(
        attention=attention, experts=experts, prefill=prefill, encoder=encoder, groups=groups, deployment=deployment
    )
    if not wait:
        say("The controller has the order.")
        return
    settled = follow(client, lambda status: describe_unsettled(of_deployment(status, deployment)).splitlines())
    say(describe_workers(of_deployment(settled, deployment).workers))


@with_client
def autoscale(
    client: Client,
    paused: Annotated[bool | None, typer.Option("--pause/--resume", help="Paused, it leaves the sizes alone.")] = None,
    attention_min: Size = None,
    attention_max: Size = None,
    attention_standby: Size = None,
    experts_min: Size = None,
    experts_max: Size = None,
    prefill_min: Size = None,
    prefill_max: Size = None,
    encoder_min: Size = None,
    encoder_max: Size = None,
    groups_min: GroupCount = None,
    groups_max: GroupCount = None,
    deployment: Deployment = "",
) -> None:
    """Change the autoscaler's bounds or pause it, and show its decisions."""
    client.autoscale(
        paused=paused,
        attention_min=attention_min,
        attention_max=attention_max,
        attention_standby=attention_standby,
        experts_min=experts_min,
        experts_max=experts_max,
        prefill_min=prefill_min,
        prefill_max=prefill_max,
        encoder_min=encoder_min,
        encoder_max=encoder_max,
        groups_min=groups_min,
        groups_max=groups_max,
        deployment=deployment,
    )
    say(describe_scaling(of_deployment(client.status(), deployment)))


@with_client
def stop(client: Client) -> None:
    """Let open streams finish, shut the cluster down, and wait until its ports are closed."""
    client.stop()
    deadline_s = time.monotonic() + _STOP_TIMEOUT_S
    with contextlib.suppress(MoesaicError):
        while time.monotonic() < deadline_s:
            if client.status().draining:
                deadline_s = time.monotonic() + _STOP_TIMEOUT_S
            time.sleep(0.1)
    if time.monotonic() >= deadline_s:
        raise UnavailableError(f"the cluster still runs {_STOP_TIMEOUT_S} s after it was told to stop")
    say("Stopped.")
