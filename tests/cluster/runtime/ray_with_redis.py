"""A Ray of two nodes on loopback, whose head keeps its state in a Redis, and can be killed and started again."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from moesaic.cluster.runtime.ray_session import isolate


class RayWithRedis(contextlib.ExitStack):
    """`serve` joins its head with `--ray-address`, given its `env`."""

    def __init__(self, home, port, redis_address, password):
        super().__init__()
        self.address = f"127.0.0.1:{port}"
        self.env = os.environ | isolate(home) | {"RAY_gcs_rpc_server_reconnect_timeout_s": "600"}
        self.env["RAY_TMPDIR"] = self.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        command = [sys.executable, "-P", Path(__file__), str(port), password]
        env = self.env | {"RAY_REDIS_ADDRESS": redis_address}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._owner = self.enter_context(subprocess.Popen(command, env=env, text=True, **pipes))
        self.do("start_head")
        self.do("start_node")

    def do(self, action):
        """Call a method of `_Owner`, and wait for it."""
        print(action, file=self._owner.stdin, flush=True)
        assert self._owner.stdout.readline() == "done\n"


class _Owner:
    def __init__(self, port, password):
        self._options = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 80 << 20, "wait": False}
        self._head_options = {"gcs_server_port": port, "redis_password": password}

    def start_head(self):
        from ray.cluster_utils import Cluster

        self._actors = None
        self._cluster = Cluster()
        self._head = self._cluster.add_node(**self._options, **self._head_options)

    def start_node(self):
        self._cluster.add_node(**self._options)

    def kill_heads_ray(self):
        """Its actors live on until `kill_head`."""
        tops = [psutil.Process(own.process.pid) for owns in self._head.all_processes.values() for own in owns]
        self._actors = [child for top in tops for child in top.children(recursive=True)]
        _kill(tops)

    def kill_head(self):
        if self._actors is None:
            self.kill_heads_ray()
        _kill(self._actors)
        self._head.kill_all_processes(check_alive=False, wait=True)

    def kill_gcs(self):
        self._head.kill_gcs_server()

    def start_gcs(self):
        self._head.start_gcs_server()


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    owner = _Owner(int(sys.argv[1]), sys.argv[2])
    try:
        for line in sys.stdin:
            getattr(owner, line.strip())()
            print("done", file=replies, flush=True)
    finally:
        _kill(psutil.Process().children(recursive=True))
