"""Compiling a model's Triton kernels in a process of its own, since this one may have the interpreter on."""

import json
import os
import subprocess
import sys
from pathlib import Path

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
_OLD_TRITON = Path(sys.prefix, "triton-3.6.0")  # where `make test-slow` puts it


def compiled_kernels(script, folder, config, capability, triton, *more):
    """What that module of this package prints about each kernel. `triton` is "3.6" or "current"."""
    (folder / "config.json").write_text(json.dumps(config))
    arguments = folder, capability, SHARED_BYTES[capability], *more
    command = [sys.executable, "-m", f"{__package__}.{script}", *map(str, arguments)]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if triton == "3.6":
        assert _OLD_TRITON.exists(), f"run 'make .venv/{_OLD_TRITON.name}' first"
        env["PYTHONPATH"] = str(_OLD_TRITON)
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    return list(map(json.loads, result.stdout.splitlines()))
