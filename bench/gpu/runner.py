"""Running parts one after another, while the log and the report are kept up to date."""

import codecs
import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bench.gpu.findings import FILE_VARIABLE, read_findings
from bench.gpu.parts import Part
from bench.gpu.report import PartResult, Report, Verdict

LOG_NAME = "check.log"
REPORT_NAME = "report.json"
_POLL_S = 0.25
_STACKS_S = 1.0  # for a stopped part to print its stacks


class Log:
    """A file that parts write to directly, so that it lacks nothing if the runner dies. The terminal gets a copy."""

    def __init__(self, path: Path) -> None:
        path.write_bytes(b"")
        self.file = path.open("ab", buffering=0)
        self._reader = path.open("rb")
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, text: str) -> None:
        self.file.write(f"{text}\n".encode())
        self.echo()

    def echo(self) -> None:
        print(self._decoder.decode(self._reader.read()), end="", flush=True)

    def close(self) -> None:
        self.file.close()
        self._reader.close()


@contextlib.contextmanager
def _process_group() -> Iterator[int]:
    """A new process group, which is killed on exit. If the runner dies first, the group's leader sees to that."""
    with subprocess.Popen(["sh", "-c", "read line; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            os.killpg(leader.pid, signal.SIGKILL)


class Runner:
    """Runs each part in a process group of its own, so that one that fails or hangs does not stop the rest."""

    def __init__(self, parts: Mapping[str, Part], machine: dict[str, Any], folder: Path) -> None:
        self._parts = parts
        self._folder = folder.resolve()
        self._report = Report(machine, {name: PartResult(part.limit_s) for name, part in parts.items()})
        self._log = Log(self._folder / LOG_NAME)

    def run(self) -> int:
        """Returns the check's exit status."""
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a part that is stopped would otherwise dump gigabytes
        self._log.write(", ".join(f"{name} {value}" for name, value in self._report.machine.items()))
        try:
            for name, part in self._parts.items():
                self._log.write(f"\n== {name}")
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                    self._run_part(part, self._report.parts[name], Path(scratch, "findings"))
        finally:
            self._report.write(self._folder / REPORT_NAME)
            self._log.write(f"\n{self._report.summary()}\n\nThe log and the report are in {self._folder}.")
            self._log.close()
        return self._report.exit_status()

    def _run_part(self, part: Part, result: PartResult, findings: Path) -> None:
        findings.touch()
        result.verdict = Verdict.UNFINISHED
        started_s = time.monotonic()
        with _process_group() as group:
            process = self._start(part, group, findings)
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_S)
                exit_status = process.returncode
                result.seconds = round(time.monotonic() - started_s, 2)
                result.figures = read_findings(findings, "figures")
                result.failed_tests = read_findings(findings, "failed_tests")
                if exit_status is not None or result.seconds >= part.limit_s:
                    break
                self._report.write(self._folder / REPORT_NAME)
                self._log.echo()
            result.end(exit_status)
            if exit_status is None:
                self._log.write(f"\nStopped after {part.limit_s:g} s. Its processes were here:")
                os.killpg(group, signal.SIGABRT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_STACKS_S)
        process.wait()

    def _start(self, part: Part, group: int, findings: Path) -> subprocess.Popen[bytes]:
        own = {
            "MOESAIC_CHECK_OUT": str(self._folder),
            FILE_VARIABLE: str(findings),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
        }
        return subprocess.Popen(
            [sys.executable, "-m", *part.arguments],
            stdin=subprocess.DEVNULL,
            stdout=self._log.file,
            stderr=subprocess.STDOUT,
            env=os.environ | own,
            process_group=group,
        )
