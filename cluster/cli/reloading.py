"""The commands that change a running cluster's keys and router settings, and that print its config."""

from typing import Annotated

import typer

from moesaic.cluster.cli.following import follow
from moesaic.cluster.cli.options import ConfigFile, Settings, with_client
from moesaic.cluster.user_io.terminal import say
from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.errors import (
    AuthenticationError,
    MoesaicError,
    PermissionDeniedError,
)
from moesaic.router.client import Client


@with_client
def reload(
    client: Client,
    config: ConfigFile = None,
    settings: Settings = None,
    routers: Annotated[bool, typer.Option("--routers", help="Also replace the routers, one at a time.")] = False,
    wait: Annotated[bool, typer.Option(help="If routers are replaced, return only once all of them are.")] = True,
) -> None:
    """Read the API keys and certificates again, and change the routers' settings."""
    from moesaic.cluster.config.loader import load_config
    from moesaic.cluster.config.printing import given_values

    client.reload(given_values(load_config(config, settings or ())), from_defaults=bool(config), routers=routers)
    say("Every router has reloaded.")
    if wait:
        _follow_replacements(client)


def _follow_replacements(client: Client) -> None:
    replaced: set[str] = set()

    def progress(status: StatusReply) -> list[str]:
        left = list(status.routers_to_replace)
        if failure := status.router_replacement_failure:
            raise MoesaicError(f"these routers were not replaced, and go on serving: {', '.join(left)}. {failure}")
        replaced.update(left)
        return [f"Replacing {left[0]}" + (f", and then {len(left) - 1} more" if left[1:] else "")] if left else []

    try:
        follow(client, progress)
    except (AuthenticationError, PermissionDeniedError):
        say("The key that gave this order may no longer see the status.")
    else:
        if replaced:
            say("The routers are replaced.")


@with_client
def config(client: Client, config: ConfigFile = None, settings: Settings = None) -> None:
    """Print the running cluster's config. With --config or --set, check and print those instead, with no cluster."""
    say((_checked(config, settings) if config or settings else client.config()).rstrip("\n"))


def _checked(path: ConfigFile, settings: Settings) -> str:
    from moesaic.cluster.config.credentials import load_fallback, load_tenants, load_tls
    from moesaic.cluster.config.deployments import listed_deployments, served_name
    from moesaic.cluster.config.loader import load_config
    from moesaic.cluster.config.printing import as_yaml
    from moesaic.cluster.config.reloading import check_fallback_model
    from moesaic.cluster.layout.long_prompts import check_long_prompts

    given = load_config(path, settings or ())
    check_fallback_model(given.router.fallback, [served_name(own) for own, _ in listed_deployments(given)])
    for own, _ in listed_deployments(given):
        check_long_prompts(own)
    load_tenants(given.router.keys_file)
    load_tls(given.router.tls)
    load_fallback(given.router.fallback)
    return as_yaml(given)
