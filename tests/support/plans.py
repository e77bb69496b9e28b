"""Running `moesaic plan` in this process."""

import json

from typer.testing import CliRunner

from moesaic.cluster.cli import app


def plan(*arguments):
    return json.loads(CliRunner().invoke(app, ["plan", *map(str, arguments), "--json"], catch_exceptions=False).stdout)
