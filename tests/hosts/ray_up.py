"""A real `ray up` of the shipped file, over ssh, onto test machines."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from moesaic.router.client import Client
from tests.hosts.machines import SHARED

ROOT = Path(__file__).parents[2]
MODEL = SHARED / "model"


class RayUp:
    """The operator's own machine, with `deploy/ray/local.yaml` filled in. The first of the `machines` is the head."""

    def __init__(self, folder, machines, model, config, changes=()):
        self._folder, self._head = folder, machines[0]
        shared = self._head.shared
        shutil.copytree(model, shared / MODEL.name, dirs_exist_ok=True)
        (shared / "config.yaml").write_text(config)
        text = (ROOT / "deploy" / "ray" / "local.yaml").read_text()
        usual = {
            "192.0.2.10": self._head.address,
            "192.0.2.11, 192.0.2.12": ", ".join(machine.address for machine in machines[1:]),
            "~/.ssh/id_ed25519": str(shared / "key"),
            "serve.sh --min-nodes 2": f"serve.sh --min-nodes 2 --config {SHARED}/config.yaml",
        }
        for old, new in (usual | dict(changes)).items():
            assert old in text
            text = text.replace(old, new)
        (folder / "local.yaml").write_text(text)
        # An edit between two runs of `ray up` would make Ray restart all nodes, so they run in a copy.
        (checkout := folder / "checkout").mkdir()
        sources = [own for own in yaml.safe_load(text)["file_mounts"].values() if (ROOT / own).exists()]
        subprocess.run(["cp", "-a", *sources, checkout], cwd=ROOT, check=True)
        self._checkout = checkout

    def __call__(self, command, *arguments):
        """Run `ray COMMAND local.yaml ARGUMENTS`, and return its output."""
        env = os.environ | {"HOME": str(self._folder), "RAY_TMPDIR": str(self._folder), "RAY_USAGE_STATS_ENABLED": "0"}
        program = [Path(sys.executable).with_name("ray"), command, self._folder / "local.yaml", *arguments]
        result = subprocess.run(
            program, cwd=self._checkout, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def key(self, name):
        return (self._head.home / ".moesaic" / f"{name}.key").read_text().strip()

    def client(self, machine, key_name):
        return Client(f"{machine.address}:50051", api_key=self.key(key_name))
