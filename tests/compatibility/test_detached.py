"""The flags and methods that need a cluster of their own: TLS, `--detach` and stopping."""

import re
from pathlib import Path

import psutil
import pytest
import trustme

from moesaic.router.client import Client, UnavailableError
from tests.compatibility.stored import STORED, assert_answers_as_stored
from tests.support.processes import is_alive, moesaic


@pytest.mark.slow
def test_the_stored_int8_checkpoint_is_served_detached_under_tls_until_it_is_stopped(tmp_path):
    authority, trusted, both = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(trusted)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both)
    settings = ["router={grpc_port: 0, http_port: 0}", f"router.tls.certificate={both}", f"router.tls.key={both}"]
    settings += ["experts.workers=0", "attention.kv_cache=64MiB"]
    started = moesaic("serve", STORED / "int8", "--detach", *(f"--set={setting}" for setting in settings))
    assert started.returncode == 0, started.stdout + started.stderr
    address, log, pid = re.search(r"gRPC on (\S+),.*Log: +(\S+) \(process (\d+)", started.stdout, re.DOTALL).groups()
    daemon = psutil.Process(int(pid))
    try:
        with Client(address, tls=trusted) as client:
            assert_answers_as_stored(client, "int8")
            assert moesaic("status", "--address", address, "--tls").stderr.count("error: ") == 1  # an unknown authority
            assert moesaic("stop", "--address", address, "--tls-ca", trusted).returncode == 0
            with pytest.raises(UnavailableError):
                client.describe()
    finally:
        if is_alive(daemon):
            daemon.kill()
        Path(log).unlink()
