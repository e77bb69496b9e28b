"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from moesaic.router.client import DEFAULT_ADDRESS, Client

Address = Annotated[str, typer.Option(metavar="HOST:PORT", help="A router's gRPC address, or several with commas.")]
ApiKey = Annotated[
    str | None, typer.Option(envvar="MOESAIC_API_KEY", help="Your API key, if the cluster requires one.")
]
Tls = Annotated[bool, typer.Option("--tls", help="Connect with TLS.")]
TlsCa = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Connect with TLS, and trust the CA certificates in FILE.")
]
ConfigFile = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML config file.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a config key, as in experts.workers=3.")
]


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that reach a cluster, and pass it a client as its first argument."""

    def run(
        address: Address = DEFAULT_ADDRESS, api_key: ApiKey = None, tls: Tls = False, tls_ca: TlsCa = None, **own: Any
    ) -> None:
        with Client(address, api_key=api_key, tls=tls_ca or tls) as client:
            command(client, **own)

    _, *own = inspect.signature(command).parameters.values()
    *shared, _ = inspect.signature(run).parameters.values()
    vars(run)["__signature__"] = inspect.Signature([*own, *shared])  # which typer reads
    return functools.update_wrapper(run, command)
