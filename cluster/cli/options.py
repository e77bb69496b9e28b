"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Address = Annotated[str, typer.Option(metavar="HOST:PORT", help="The router's gRPC address.")]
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
