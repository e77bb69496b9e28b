"""One detached cluster with a lone router on a real Ray, which is reloaded, replaced and killed under load."""

import contextlib
import http.client
import os
import signal

import pytest

from bench.harness.checked_streams import Streams
from bench.harness.http_callers import HttpCallers, complete
from moesaic.cluster.config.loader import parse_config
from moesaic.protos.process.network import Address, listen
from moesaic.router.client import AuthenticationError, Client, MoesaicError
from tests.support.clusters import LOOPBACK, wait_for
from tests.support.detached import detached
from tests.support.exactness import REQUESTS
from tests.support.processes import is_alive, moesaic

pytestmark = pytest.mark.slow

KEY = "sk-operator"
KEYS = f"tenants:\n  ops: {{key: {KEY}, admin: true}}\n"
SETTINGS = ["router={grpc_port: 0, http_port: 0}", "attention={kv_cache: 64MiB, threads: 1}", "experts.workers=0"]


def next_router(client, pid):
    def find():
        with contextlib.suppress(MoesaicError):
            return next((own for own in client.status().routers if own.pid != pid), None)

    return wait_for(find, timeout_s=120, interval_s=0.1)


def test_keys_change_and_the_http_port_stays_open_until_the_cluster_ends(tiny, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text(KEYS + "  ann: {key: sk-revoked}\n")
    with (
        detached(tiny, [*SETTINGS, f"router.keys_file={keys}"]) as cluster,
        Client(cluster.address, api_key=KEY) as ops,
    ):

        def command(*arguments):
            return moesaic(*arguments, "--address", cluster.address, "--api-key", KEY)

        [first] = ops.status().routers
        streams = Streams(ops, REQUESTS[:1])
        with streams, HttpCallers([first.http_address], KEY) as callers:
            many = "".join(f"  tenant-{number}: {{key: sk-{number:0200}}}\n" for number in range(1000))
            keys.write_text(KEYS + many)  # more than Ray passes on in one piece
            ops.reload()
            with Client(cluster.address, api_key="sk-revoked") as revoked, pytest.raises(AuthenticationError):
                revoked.describe()
            result = command("reload", "--set", "router.keep_alive_s=77")
            assert result.stdout.endswith("The routers are replaced.\n"), result.stdout + result.stderr
        assert not streams.faults + callers.faults, cluster.log.read_text()
        assert parse_config(command("config").stdout, "the output").router.keep_alive_s == 77

        keys.write_text("tenants: {ops: {key: sk-operator, share: none}}")
        assert "nothing was reloaded" in command("reload").stderr
        second = next_router(ops, first.pid)
        os.kill(second.pid, signal.SIGKILL)
        wait_for(lambda: "router lost" in cluster.log.read_text())
        with contextlib.closing(http.client.HTTPConnection(first.http_address, timeout=120)) as connection:
            assert complete(connection, KEY)[0] == 200
        assert next_router(ops, second.pid).http_address == first.http_address

        ops.stop()
        wait_for(lambda: not is_alive(cluster.daemon), timeout_s=60)
        listen(Address(LOOPBACK, int(first.http_address.rpartition(":")[2])), "the port is free").close()
