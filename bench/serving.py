"""A `moesaic serve` process, started as a user would start it. The tests use it too."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

TOPOLOGIES: dict[str, dict[str, object]] = {"colocated": {"experts.workers": 0}, "default": {}}
# The speed of a step is what most benchmarks measure, and many tests need a stream to last. Drafts would blur both.
_USUAL = {"speculation.method": "off"}
_READY = re.compile(r"gRPC on (\S+), OpenAI's API on (\S+)/v1")
_FREE_PORTS = ["--set", "router.grpc_port=0", "--set", "router.http_port=0"]


class Serving:
    def __init__(
        self,
        *arguments: str,
        settings: Mapping[str, object] | None = None,
        command: Sequence[str] = (sys.executable, "-m", "moesaic.cluster"),
        env: Mapping[str, str] | None = None,
    ) -> None:
        """Starts the process in a session and a folder of its own, on free ports, and does not wait for it.

        A setting whose value is None is left out.
        """
        settings = _USUAL | dict(settings or {})
        overrides = [f"--set={key}={value}" for key, value in settings.items() if value is not None]
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "output")
        self._started_s = time.monotonic()
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "serve", *_FREE_PORTS, *arguments, *overrides],
                stdout=log,
                stderr=log,
                cwd=self._folder.name,
                env=env,
                start_new_session=True,
            )

    @property
    def output(self) -> str:
        return self._log.read_text()

    def wait_until_ready(self, timeout_s: float = 900) -> Self:
        while not (ready := _READY.search(self.output)):
            if self.process.poll() is not None or time.monotonic() > self._started_s + timeout_s:
                raise RuntimeError(f"moesaic serve did not become ready:\n{self.output}")
            time.sleep(0.05)
        self.start_up_s = time.monotonic() - self._started_s
        self.address, self.http_url = ready.groups()
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
            self._folder.cleanup()
