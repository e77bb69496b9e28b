"""Run every part in a process of its own, so that one that fails or hangs does not stop the rest."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time

import torch

_PYTEST = ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
_KERNEL_TESTS = [f"tests/workers/kernels/test_{name}.py" for name in ("accuracy", "invariance")]
_MODEL_TESTS = ["tests/workers/test_triton_model.py", "tests/workers/attention/execution/test_graphs.py"]
_TIER_TESTS = "tests/workers/experts/store/test_tiers.py"

# Each part's module and arguments, and its most seconds. They add up to less than eight minutes.
PARTS = {
    "kernels": ([*_PYTEST, "-n", "12", "-k", "triton", *_KERNEL_TESTS], 70),
    "exactness": ([*_PYTEST, "-n", "8", *_MODEL_TESTS, _TIER_TESTS], 60),
    "nccl": ([*_PYTEST, "tests/workers/test_worker_processes.py"], 75),
    "links": (["bench.gpu.links"], 40),
    "experts": (["bench.gpu.experts"], 35),
    "tiers": (["bench.gpu.tiers"], 35),
    "decode-granite": (["bench.gpu.decode", "granite"], 45),
    "decode-qwen3": (["bench.gpu.decode", "qwen3-30b-a3b"], 110),
}


def run(arguments: list[str], limit_s: float) -> str:
    process = subprocess.Popen([sys.executable, "-u", "-m", *arguments], start_new_session=True)
    try:
        return "FAILED" if process.wait(limit_s) else "passed"
    except subprocess.TimeoutExpired:
        return f"FAILED: stopped after {limit_s} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    names = parser.parse_args().parts
    if not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} finds no GPU")
    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
    verdicts = []
    for name in names:
        print(f"\n== {name}", flush=True)
        start_s, verdict = time.monotonic(), run(*PARTS[name])
        verdicts.append(f"{name:<16}{time.monotonic() - start_s:5.0f} s  {verdict}")
    print("", *verdicts, sep="\n")
    sys.exit(any("FAILED" in verdict for verdict in verdicts))


if __name__ == "__main__":
    main()
