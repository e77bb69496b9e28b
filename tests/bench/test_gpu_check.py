"""The parts of `make gpu-check`, rehearsed on the CPU at toy sizes."""

import re
import subprocess
import sys

import pytest

from bench.gpu import decode, experts, links, tiers
from bench.gpu.__main__ import PARTS, run
from bench.gpu.device import ON_GPU

pytestmark = pytest.mark.skipif(ON_GPU, reason="with a GPU, run make gpu-check itself")


@pytest.mark.parametrize(
    ("part", "line", "count"),
    [
        (links.main, r"\d us a round trip", 3),
        (experts.main, r"% of the \w+; torch._grouped_mm", 8),
        (tiers.main, r"streams [\d.]+ GB/s|\d us a layer", 10),
        (lambda: decode.main(["granite"]), r"C=\d+ +\w+ +[-\d.]+ ms a step", 4),
    ],
    ids=["links", "experts", "tiers", "decode"],
)
def test_a_part_reports_its_figures(part, line, count, capsys, cache_home):
    part()
    assert len(re.findall(line, capsys.readouterr().out)) == count


def test_a_part_that_fails_or_hangs_gets_a_verdict_and_all_fit_in_eight_minutes():
    assert run(["json.tool", "--help"], 60) == "passed"
    assert run(["json.tool", "/absent"], 60) == "FAILED"
    assert run(["timeit", "while True: pass"], 0.2) == "FAILED: stopped after 0.2 s"
    assert sum(limit_s for _, limit_s in PARTS.values()) < 475


def test_it_needs_no_package_that_only_the_cluster_or_the_router_does():
    paths = {argument for arguments, _ in PARTS.values() for argument in arguments if argument.endswith(".py")}
    modules = [path.removesuffix(".py").replace("/", ".") for path in paths] + [
        m.__name__ for m in (links, tiers, decode)
    ]
    absent = dict.fromkeys(
        ["ray", "pydantic", "starlette", "llguidance", "uvicorn", "prometheus_client", "grpc_health"]
    )
    code = f"import sys; sys.modules.update({absent}); import tests.conftest, {', '.join(modules)}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
