"""The commands that add, replace and remove a running cluster's deployments."""

from collections.abc import Iterable
from typing import Annotated

import typer

from moesaic.cluster.cli.following import follow
from moesaic.cluster.cli.options import ConfigFile, Settings, with_client
from moesaic.cluster.cli.reports.status_text import describe_deployments
from moesaic.cluster.user_io.terminal import say, warn
from moesaic.cluster.user_io.text_files import typed_path
from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.errors import MoesaicError, UnavailableError
from moesaic.router.client import Client


@with_client
def deploy(
    client: Client,
    model: Annotated[str, typer.Argument(help="The model: a Hugging Face id, or a folder that every node has.")],
    name: Annotated[
        str, typer.Option(help="What requests call it. It replaces what that name serves.", show_default="the model")
    ] = "",
    share: Annotated[
        float | None, typer.Option(metavar="FRACTION", help="Take only this part of the name's new requests.")
    ] = None,
    config: ConfigFile = None,
    settings: Settings = None,
    wait: Annotated[bool, typer.Option(help="Return only once it serves.")] = True,
) -> None:
    """Add a model, replace one, change its settings, or give it a share of a name's requests."""
    from moesaic.cluster.config.loader import load_config
    from moesaic.cluster.config.printing import given_values

    given = given_values(load_config(config, settings or ()))
    if (folder := typed_path(model)).is_dir():  # the controller has another working directory
        model = str(folder.resolve())
    if (draft := given.get("speculation", {}).get("draft_model")) and (folder := typed_path(draft)).is_dir():
        given["speculation"]["draft_model"] = str(folder.resolve())
    rollout_id = client.deploy(model, name=name, share=share, settings=given, from_defaults=bool(config))
    if not wait:
        ids = [own.deployment for own in client.status().rollouts if own.id == rollout_id]
        say(f"Deploying {ids[0]}." if ids else "The controller has the order.")
        return

    def progress(status: StatusReply) -> list[str]:
        rollout = next((own for own in status.rollouts if own.id == rollout_id), None)
        if not rollout:
            raise UnavailableError("the cluster has forgotten this order, since it has restarted or had many others")
        if rollout.state == "failed":
            raise MoesaicError(f"{rollout.deployment} was not deployed, and nothing has changed: {rollout.detail}")
        if rollout.state == "done":
            return []
        return [f"{rollout.deployment}: {rollout.detail}", *_activities(status, rollout.deployment)]

    try:
        say(describe_deployments(follow(client, progress)))
    except KeyboardInterrupt:
        warn("the cluster goes on deploying it: `status` shows its progress, and `undeploy` with its id cancels it")
        raise


@with_client
def undeploy(
    client: Client,
    deployment: Annotated[str, typer.Argument(help="Its id, as `status` shows it, or a name that has only one.")],
    wait: Annotated[bool, typer.Option(help="Return only once its workers are gone.")] = True,
) -> None:
    """Give a deployment no more requests, and stop it once its open streams have ended."""
    before = client.status()
    client.undeploy(deployment)
    if not wait:
        say("The controller has the order.")
        return
    ids = {own.id for own in before.deployments if deployment in (own.id, own.name)}

    def progress(status: StatusReply) -> list[str]:
        return [f"{own.id}: stopping, once it has no open stream" for own in status.deployments if own.id in ids]

    say(describe_deployments(follow(client, progress)))


def _activities(status: StatusReply, deployment: str) -> Iterable[str]:
    return [f"{own.id}: {own.activity}" for own in status.workers if own.deployment == deployment and own.activity]
