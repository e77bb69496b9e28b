"""The check's JSON report, and the summary and the exit status that follow from it."""

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from bench.gpu.findings import MISSED_STATUS

REPORT_VERSION = 1


class Verdict(StrEnum):
    NOT_RUN = "not run"
    UNFINISHED = "unfinished"  # it is running, or the check was killed while it ran
    PASSED = "passed"
    MISSED = "missed a target"
    TIMED_OUT = "timed out"
    FAILED = "failed"  # a wrong result, or an error


_EXIT_STATUSES = {Verdict.FAILED: 1, Verdict.TIMED_OUT: 11, Verdict.MISSED: MISSED_STATUS}  # the gravest first


@dataclass
class PartResult:
    """What is known of one part so far."""

    limit_s: float
    verdict: Verdict = Verdict.NOT_RUN
    seconds: float = 0.0
    exit_status: int | None = None
    figures: list[dict[str, Any]] = field(default_factory=list)
    failed_tests: list[str] = field(default_factory=list)

    def end(self, exit_status: int | None) -> None:
        """None stands for a part that was stopped at its limit. A test that failed before that counts for more."""
        self.exit_status = exit_status
        verdicts = {0: Verdict.PASSED, MISSED_STATUS: Verdict.MISSED, None: Verdict.TIMED_OUT}
        self.verdict = Verdict.FAILED if self.failed_tests else verdicts.get(exit_status, Verdict.FAILED)

    def details(self) -> list[str]:
        misses = [own for own in self.figures if own["target"] is not None and own["value"] < own["target"]]
        lines = [f"{own['name']} is at {own['value']:.1%}, and the target is {own['target']:.0%}" for own in misses]
        if self.verdict in (Verdict.FAILED, Verdict.TIMED_OUT) and self.exit_status is None:
            lines.append(f"stopped at its limit of {self.limit_s:g} s")
        return [*self.failed_tests, *lines]


@dataclass
class Report:
    """The machine, and every part that was asked for."""

    machine: dict[str, Any]
    parts: dict[str, PartResult]

    def write(self, path: Path) -> None:
        """Replace the file in one step, so that it is whole whenever the check is killed."""
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps({"version": REPORT_VERSION} | asdict(self), indent=2) + "\n")
        draft.replace(path)

    def summary(self) -> str:
        lines = []
        for name, result in self.parts.items():
            lines.append(f"{name:<16}{result.seconds:5.0f} s  {result.verdict}")
            lines += [f"    {detail}" for detail in result.details()]
        return "\n".join(lines)

    def exit_status(self) -> int:
        verdicts = {result.verdict for result in self.parts.values()}
        return next((status for verdict, status in _EXIT_STATUSES.items() if verdict in verdicts), 0)
