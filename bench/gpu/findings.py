"""What a part tells the runner: its figures and its failed tests, each at once, since the part may be stopped."""

import json
import os
from pathlib import Path
from typing import Any

FILE_VARIABLE = "MOESAIC_CHECK_FINDINGS"
MISSED_STATUS = 10  # of a part that only missed a speed target; neither Python nor pytest exits with it


def record_figure(name: str, value: float, unit: str, target: float | None = None) -> None:
    """`target` is the least value that passes."""
    _append("figures", {"name": name, "value": value, "unit": unit, "target": target})


def record_failed_test(name: str) -> None:
    _append("failed_tests", name)


def read_findings(path: Path, kind: str) -> list[Any]:
    *whole_lines, _ = path.read_text().split("\n")
    return [entry[kind] for entry in map(json.loads, whole_lines) if kind in entry]


def _append(kind: str, finding: object) -> None:
    if path := os.environ.get(FILE_VARIABLE):
        with Path(path).open("a") as file:
            file.write(json.dumps({kind: finding}) + "\n")
