"""A Ray on loopback that a test owns, and can look into."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from moesaic.cluster.runtime.ray_session import isolate


class OwnRay(contextlib.ExitStack):
    """`serve` joins it with `--ray-address`, given its `env`."""

    def __init__(self, home, nodes=1):
        super().__init__()
        self.env = os.environ | isolate(home)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, "-P", __file__, str(nodes)]
        self._head = self.enter_context(subprocess.Popen(command, env=self.env, **pipes))
        self.address = pickle.load(self._head.stdout)

    @property
    def raylet(self):
        [raylet] = [child for child in psutil.Process(self._head.pid).children() if child.name() == "raylet"]
        return raylet

    def saved_values(self):
        """All that the head's key-value store has in the namespaces of named actors."""
        self._head.stdin.write(b"\n")
        self._head.stdin.flush()
        return pickle.load(self._head.stdout)

    def object_store(self):
        """The whole of its memory, in which an object stays after it is freed."""
        files = [own for own in Path(f"/proc/{self.raylet.pid}/fd").iterdir() if _is_object_store(own)]
        return files[0].read_bytes()


def _is_object_store(descriptor):
    with contextlib.suppress(FileNotFoundError):
        return descriptor.readlink().name.startswith("plasma")


def _run_head(nodes):
    import ray
    from ray.cluster_utils import Cluster
    from ray.experimental import internal_kv as kv

    def reply(value):
        sys.stdout.buffer.write(pickle.dumps(value))
        sys.stdout.flush()

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.environ["RAY_TMPDIR"] = folder
        cluster = Cluster()
        for _ in range(nodes):
            cluster.add_node(num_cpus=2, include_dashboard=False, object_store_memory=80 << 20)
        ray.init(cluster.address, log_to_driver=False)
        reply(ray.get_runtime_context().gcs_address)
        for _ in sys.stdin:
            spaces = {actor["namespace"] for actor in ray.util.list_named_actors(all_namespaces=True)}
            keys = [(key, space) for space in spaces for key in kv._internal_kv_list("", namespace=space)]
            reply([kv._internal_kv_get(key, namespace=space) for key, space in keys])
        sys.stdout = sys.stderr  # Ray may still have lines to print
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    _run_head(int(sys.argv[1]))
