"""`moesaic`, with attention workers whose steps take at least `STEP_S`.

A worker then has a capacity of its own, and another one adds to it, even where all share two cores.
"""

import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bench.serving import Serving
from moesaic.protos.contracts.roles import Role

STEP_S, BATCH, TOKENS = 0.04, 16, 4  # so a worker can finish 100 requests a second
TARGET_QPS = 70


def paced_serving(model: str, settings: Mapping[str, object]) -> Serving:
    usual = {"experts.workers": 0, "attention.max_running": BATCH, "attention.threads": 1, "log.level": "warning"}
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    return Serving(model, settings=usual | dict(settings), command=(sys.executable, "-m", "bench.paced"), env=env)


def __getattr__(name: str) -> Any:
    """Only a worker's process asks for this, and imports torch."""
    if name != "PacedWorker":
        raise AttributeError(name)
    from moesaic.workers.attention.execution.runner import ModelRunner
    from moesaic.workers.attention.worker import AttentionWorker

    def run(runner: ModelRunner, chunks: Any, unpaced: Any = ModelRunner.run) -> Any:
        ends_s = time.monotonic() + STEP_S
        progress = unpaced(runner, chunks)
        time.sleep(max(ends_s - time.monotonic(), 0))
        return progress

    ModelRunner.run = run  # type: ignore[assignment, method-assign]
    return AttentionWorker


if __name__ == "__main__":
    from moesaic.cluster import cli
    from moesaic.cluster.runtime import actor_classes

    actor_classes.WORKERS[Role.ATTENTION] = "bench.paced:PacedWorker"
    cli.main()
