"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Address = Annotated[str, typer.Option(metavar="HOST:PORT", help="The router's gRPC address.")]
ApiKey = Annotated[str | None, typer.Option(envvar="MOESAIC_API_KEY", help="Needed if the cluster has keys.")]
Tls = Annotated[bool, typer.Option("--tls", help="Connect with TLS.")]
TlsCa = Annotated[Path | None, typer.Option(metavar="FILE", help="Connect with TLS, and trust these certificates.")]
ConfigFile = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML config.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in experts.workers=3.")
]
