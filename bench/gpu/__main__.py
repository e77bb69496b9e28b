"""Check the correctness and the speed of the GPU code.

The exit status is 1 if a part failed, or else 11 if one timed out, or else 10 if one missed a speed target.
"""

import argparse
import json
import signal
import subprocess
import sys
from pathlib import Path

from bench.gpu.parts import PARTS, Part
from bench.gpu.runner import Runner


def positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive number")
    return float(text)


def limit(text: str) -> tuple[str, float]:
    name, _, seconds = text.partition("=")
    if name not in PARTS or not seconds:
        raise argparse.ArgumentTypeError(f"'{text}' is not PART=SECONDS, with one of {', '.join(PARTS)}")
    return name, positive(seconds)


def choose_parts(names: list[str], factor: float, limits_s: dict[str, float]) -> dict[str, Part]:
    return {name: PARTS[name]._replace(limit_s=limits_s.get(name, factor * PARTS[name].limit_s)) for name in names}


def main() -> None:
    defaults = [name for name, part in PARTS.items() if part.is_default]
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=defaults, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="the folder for the log and report")
    parser.add_argument("--limit-factor", type=positive, default=1, help="multiplies every part's time limit")
    parser.add_argument("--limits", nargs="+", type=limit, default=[], metavar="PART=SECONDS")
    parser.add_argument("--allow-cpu", action="store_true", help="without a GPU, run the parts at toy sizes")
    options = parser.parse_args()
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {options.out}: {error.strerror}")
    machine = json.loads(subprocess.check_output([sys.executable, "-m", "bench.gpu.machine"]))
    if not machine["gpus"] and not options.allow_cpu:
        parser.exit(2, f"error: torch {machine['versions']['torch']} finds no GPU\n")
    for ending in (signal.SIGINT, signal.SIGTERM):  # exiting runs the runner's clean-up, which writes the summary
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    parts = choose_parts(options.parts, options.limit_factor, dict(options.limits))
    sys.exit(Runner(parts, machine, options.out).run())


if __name__ == "__main__":
    main()
