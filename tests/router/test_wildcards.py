"""`router.host`'s wildcards. They are bound in a network namespace that has nothing but loopback."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from moesaic.protos.contracts.settings import DeploymentSettings, RouterSettings
from moesaic.protos.process.network import Address
from moesaic.router.server import RouterServer

LOOPBACKS = ["127.0.0.1", "::1"]
IN_NAMESPACE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def is_open(host, port):
    try:
        socket.create_connection((host, port), timeout=10).close()
    except ConnectionRefusedError:
        return False
    return True


def reachable_from(host):
    """For the gRPC port and the HTTP port."""
    settings = RouterSettings(DeploymentSettings("m", "m", Path(), 8, 8), 8, 10, "secret")
    router = RouterServer(settings, Address(host, 0), Address(host, 0))
    ports = [router.grpc_address.port, router.http_address.port]
    found = [[loopback for loopback in LOOPBACKS if is_open(loopback, port)] for port in ports]
    router.close()
    return found


@pytest.mark.slow
def test_both_ports_listen_on_the_same_addresses():
    if subprocess.run([*IN_NAMESPACE, "true"], capture_output=True).returncode:
        pytest.skip("it needs a network namespace of its own")
    expected = {"0.0.0.0": ["127.0.0.1"], "::": LOOPBACKS, "127.0.0.1": ["127.0.0.1"], "::1": ["::1"]}
    command = [*IN_NAMESPACE, sys.executable, __file__, *expected]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=200).stdout
    assert json.loads(output) == {host: [loopbacks, loopbacks] for host, loopbacks in expected.items()}


if __name__ == "__main__":
    print(json.dumps({host: reachable_from(host) for host in sys.argv[1:]}))
