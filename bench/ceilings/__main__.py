"""Prints each main kernel's inner loop on sm_90, and the speeds that follow from it. Nothing is run or timed."""

import argparse
import json
import os
import subprocess
import sys
from typing import Any

from bench.ceilings.inner_loops import CYCLES_PER_S, PROCESSORS, Step
from bench.harness.misses import exit_if_missed

LEAST_GAIN, TARGETED = 2.5, ("latent attention", "FP8 experts")


def compile_with(python: str) -> dict[str, dict[str, Any]]:
    """By case. Each also gets its two speeds, in TFLOP/s."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    cases = {}
    for line in subprocess.check_output([python, "-W", "ignore", "-m", "bench.ceilings.compile"], env=env).splitlines():
        case = json.loads(line)
        step = case["step"] = Step(*case["step"])
        tera = case["step_flops"] * PROCESSORS * CYCLES_PER_S / 1e12
        cases[case["case"]] = case | {"ceiling": tera / step.overlapped_cycles, "serial": tera / step.serial_cycles}
    return cases


def show(title: str, cases: dict[str, dict[str, Any]]) -> None:
    print(f"\n{title:<26}instructions   cycles: issue  tensor  shared   TFLOP/s: ceiling  serial   spilled")
    for name, case in cases.items():
        step = case["step"]
        print(
            f"{name:<26}{step.instructions:12}{step.issue_cycles:16.0f}{step.tensor_cycles:8.0f}"
            f"{step.shared_cycles:8.0f}{case['ceiling']:19.0f}{case['serial']:8.0f}{case['spilled_bytes']:8} B"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="PYTHON", help="the Python of an environment with release 0.1.0")
    baseline = parser.parse_args().baseline
    now = compile_with(sys.executable)
    show("now", now)
    misses = [f"{name} spills" for name, case in now.items() if case["spilled_bytes"]]
    misses += [f"{name} has no wgmma" for name, case in now.items() if case["products"] != ["wgmma"]]
    if baseline:
        before = compile_with(baseline)
        show("0.1.0", before)
        print()
        for name, case in before.items():
            gains = [now[name][speed] / case[speed] for speed in ("ceiling", "serial")]
            print(f"{name:<26}{gains[0]:.1f} times the ceiling, and {gains[1]:.1f} times the serial speed")
            if name in TARGETED and min(gains) < LEAST_GAIN:
                misses.append(f"{name} gains less than {LEAST_GAIN} times")
    exit_if_missed(misses)


if __name__ == "__main__":
    main()
