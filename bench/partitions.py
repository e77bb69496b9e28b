"""Cuts a Ray cluster's network under open streams: each kind of worker off and back, then one link. It needs root.

The head and four workers each have a test host. The benchmark runs itself again on the head, to reach the router.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path

from bench.failover import SILENT_S, Trials, add_arguments
from bench.harness.checked_streams import await_true, ready_workers
from bench.harness.misses import exit_if_missed
from bench.harness.network_namespaces import Host, make_hosts
from bench.serving import Serving
from moesaic.cluster.runtime.ray_session import isolate
from moesaic.router.client import Client

_PORT = 6379
_CUT_S = 5  # long enough to be noticed, and too short for Ray to give up the node


def start_ray(hosts: list[Host], folder: Path) -> dict[str, str]:
    """Returns the environment that joins it. Its processes end with their hosts."""
    own = isolate(folder)
    del own["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # which would keep it on loopback; these hosts reach only each other
    env = os.environ | own | {"HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))}
    head = ["--head", f"--port={_PORT}", "--include-dashboard=false", f"--temp-dir={folder}", "--num-cpus=0"]
    for host in hosts:
        role = head if host is hosts[0] else [f"--address={hosts[0].address}:{_PORT}"]
        options = [f"--node-ip-address={host.address}", f"--object-store-memory={80 << 20}", "--num-gpus=0"]
        command = host.command(str(Path(sys.executable).with_name("ray")), "start", *role, *options)
        subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
    return env


def run_on_head(hosts: list[Host], arguments: argparse.Namespace) -> None:
    settings = {"attention.workers": 2, "experts.workers": 2, "experts.copies": 2, "attention.kv_cache": "256MiB"}
    with (
        Serving(arguments.model, f"--ray-address={hosts[0].address}:{_PORT}", settings=settings) as serving,
        Client(serving.wait_until_ready().address) as client,
    ):
        trials, by_address = Trials(client, arguments), {host.address: host for host in hosts}

        def host_of(role: str) -> Host:
            return by_address[ready_workers(client, role)[0].node]

        def cut(how: contextlib.AbstractContextManager[None]) -> Callable[[], None]:
            def fault() -> None:
                with how:
                    time.sleep(_CUT_S)
                    await_true(lambda: any(worker.suspect for worker in client.status().workers), 3)

            return fault

        trials.run("an expert worker is cut off", cut(host_of("expert").cut_off()), SILENT_S)
        trials.run("an attention worker is cut off", cut(host_of("attention").cut_off()), SILENT_S)
        trials.run("one link is cut", cut(host_of("attention").cut_from(host_of("expert"))), SILENT_S)
    exit_if_missed(trials.report())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--on-head", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.on_head:
        run_on_head([Host(*fields) for fields in json.loads(arguments.on_head)], arguments)
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, make_hosts(5) as hosts:
        env, described = start_ray(hosts, Path(folder)), json.dumps(list(map(astuple, hosts)))
        command = hosts[0].command(sys.executable, "-m", "bench.partitions", *sys.argv[1:], "--on-head", described)
        sys.exit(subprocess.run(command, env=env, check=False).returncode)


if __name__ == "__main__":
    main()
