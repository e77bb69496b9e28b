"""Runs `moesaic plan` on each config in a folder, and compares its weights' sizes with an independent count."""

import argparse
import json
from pathlib import Path
from typing import Any

from typer.testing import CliRunner

from bench.harness.implied_sizes import implied_sizes
from bench.harness.misses import exit_if_missed
from moesaic.cluster.cli import app
from moesaic.protos.errors import MoesaicError

LEAST_ACCEPTED = 38
SIZES_WITHIN = 0.02
HARDWARE = ["--hardware=H200", "--gpus=8", "--nodes=2"]  # enough for any published model


def plan(folder: Path) -> Any:
    """Raises `MoesaicError` if the config is refused."""
    return json.loads(
        CliRunner().invoke(app, ["plan", str(folder), "--json", *HARDWARE], catch_exceptions=False).stdout
    )


def compare(folder: Path, weights: dict[str, Any]) -> bool:
    """Print the sizes, and return whether they agree, for the dense weights and for the experts."""
    parts = []
    agrees = True
    ours = weights["dense_bytes"], weights["expert_bytes"]
    theirs = implied_sizes(folder)
    rows = zip(("dense", "experts", "all"), (*ours, sum(ours)), (*theirs, sum(theirs)), strict=True)
    for name, planned, implied in rows:
        error = (planned - implied) / max(implied, 1)
        agrees = agrees and abs(error) <= SIZES_WITHIN
        parts.append(f"{name} {planned / 1e9:,.2f} GB for {implied / 1e9:,.2f} ({error:+.2%})")
    print(f"{folder.name}: accepted as {weights['format']}; {', '.join(parts)}", flush=True)
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with a folder for each model, which has its config.json")
    parser.add_argument("--least", type=int, default=LEAST_ACCEPTED, help="how many must be accepted")
    arguments = parser.parse_args()
    folders = sorted(path.parent for path in arguments.folder.glob("*/config.json"))
    if not folders:
        parser.error(f"no folder in {arguments.folder} has a config.json")
    misses = []
    accepted = 0
    for folder in folders:
        try:
            weights = plan(folder)["weights"]
        except MoesaicError as refusal:
            print(f"{folder.name}: refused: {refusal}", flush=True)
            continue
        accepted += 1
        if not compare(folder, weights):
            misses.append(f"the sizes of {folder.name} differ by more than {SIZES_WITHIN:.0%}")
    print(f"{accepted} of {len(folders)} configs are accepted.")
    if accepted < arguments.least:
        misses.append(f"fewer than {arguments.least} are accepted")
    exit_if_missed(misses)


if __name__ == "__main__":
    main()
