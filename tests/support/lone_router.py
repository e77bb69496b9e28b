"""A scripted cluster in a process of its own, for limits that hold for a whole process."""

import contextlib
import json
import subprocess
import sys
import types
from pathlib import Path

import psutil

from moesaic.protos.process.network import Address


@contextlib.contextmanager
def lone_router(folder, most_files=None, is_held=False, **options):
    """Yields its `process`, and its `http` and `grpc` addresses. `options` are `ScriptedCluster`'s."""
    command = [sys.executable, "-m", __name__, str(folder), json.dumps([is_held, options])]
    if most_files:
        command = ["prlimit", f"--nofile={most_files}", *command]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root) as child:
        try:
            http, grpc = (Address(*address) for address in json.loads(child.stdout.readline()))
            yield types.SimpleNamespace(process=psutil.Process(child.pid), http=http, grpc=grpc)
        finally:
            child.kill()


if __name__ == "__main__":
    from tests.support.scripted import ScriptedCluster

    is_held, options = json.loads(sys.argv[2])
    cluster = ScriptedCluster(Path(sys.argv[1]), **options)
    if is_held:
        cluster.script.hold()
    print(json.dumps([cluster.router.http_address, cluster.router.grpc_address]), flush=True)
    sys.stdin.read()
