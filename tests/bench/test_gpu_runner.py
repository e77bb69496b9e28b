"""The runner of `make gpu-check`, with small scripts as its parts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from bench.gpu.__main__ import choose_parts
from bench.gpu.parts import PARTS
from tests.support.clusters import wait_for
from tests.support.processes import is_alive

ROOT = Path(__file__).parents[2]
SCRIPTS = {
    "passes": "print('to stdout'); print('to stderr', file=sys.stderr); record_figure('rate', 3.5, 'GB/s')\n"
    "Path(os.environ['MOESAIC_CHECK_OUT'], 'tiles.json').touch()",
    "fails": "assert 1 == 2, 'a wrong result'",
    "misses": "record_figure('decode', 0.4, 'share', 0.5); sys.exit(MISSED_STATUS)",
    "hangs": "child = subprocess.Popen(['sleep', '600']); print('about to hang')\n"
    "record_figure('child', child.pid, 'pid'); child.wait()",
}
IMPORTS = "import os, subprocess, sys; from pathlib import Path; from bench.gpu.findings import *\n"
RUN = """import json, sys; from pathlib import Path
from bench.gpu.parts import Part; from bench.gpu.runner import Runner
parts = {name: Part(*part) for name, part in json.loads(sys.argv[1]).items()}
sys.exit(Runner(parts, {'gpus': []}, Path(sys.argv[2])).run())"""


def start(folder, parts):
    for name, script in SCRIPTS.items():
        (folder / f"{name}.py").write_text(IMPORTS + script)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env |= {"PYTHONPATH": f"{ROOT}:{folder}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-c", RUN, json.dumps(parts), str(folder)]
    return subprocess.Popen(command, env=env, cwd=folder, stdout=subprocess.PIPE, text=True)


def scripts(*names, hang_s=1):
    return {name: ([name], hang_s if name == "hangs" else 60) for name in names}


def results(folder):
    path = folder / "report.json"
    return json.loads(path.read_text())["parts"] if path.exists() else {}


def has_ended(pid):
    try:
        return not is_alive(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return True


def test_each_way_to_end_has_its_own_verdict_and_stops_no_later_part(tmp_path):
    runner = start(tmp_path, scripts("fails", "hangs", "misses", "passes"))
    output, _ = runner.communicate()
    parts = results(tmp_path)
    assert runner.returncode == 1
    assert [part["verdict"] for part in parts.values()] == ["failed", "timed out", "missed a target", "passed"]
    assert parts["passes"]["figures"] == [{"name": "rate", "value": 3.5, "unit": "GB/s", "target": None}]
    assert parts["hangs"]["seconds"] >= parts["hangs"]["limit_s"] == 1
    assert output == (tmp_path / "check.log").read_text()
    for text in ("to stdout", "to stderr", "a wrong result", "decode is at 40.0%, and the target is 50%"):
        assert text in output
    assert 'hangs.py", line 3' in output  # where it hung
    assert (tmp_path / "tiles.json").exists()
    wait_for(lambda: has_ended(parts["hangs"]["figures"][0]["value"]))


@pytest.mark.parametrize(("names", "status"), [(["passes"], 0), (["misses", "passes"], 10), (["misses", "hangs"], 11)])
def test_the_exit_status_names_the_gravest_verdict(tmp_path, names, status):
    runner = start(tmp_path, scripts(*names, hang_s=0.1))
    runner.communicate()
    assert runner.returncode == status


def test_a_killed_runner_leaves_its_log_and_report_and_no_process(tmp_path):
    runner = start(tmp_path, scripts("passes", "hangs", "fails", hang_s=600))
    try:
        wait_for(lambda: results(tmp_path).get("hangs", {}).get("figures"))
        descendants = psutil.Process(runner.pid).children(recursive=True)
    finally:
        runner.kill()
        runner.communicate()
    assert [part["verdict"] for part in results(tmp_path).values()] == ["passed", "unfinished", "not run"]
    assert "about to hang" in (tmp_path / "check.log").read_text()
    assert len(descendants) == 3
    wait_for(lambda: not any(map(is_alive, descendants)))


@pytest.mark.slow
def test_a_failed_test_is_not_lost_when_a_later_one_hangs(tmp_path):
    tests = "import time\ndef test_wrong(): assert 6 * 7 == 43\ndef test_hangs(): time.sleep(600)"
    (tmp_path / "test_two.py").write_text(tests)
    arguments = ["pytest", "-p", "xdist", "-p", "bench.gpu.pytest_plugin", "-n", "1", "test_two.py"]
    runner = start(tmp_path, {"tests": (arguments, 6)})
    output, _ = runner.communicate()
    part = results(tmp_path)["tests"]
    assert (runner.returncode, part["verdict"], part["failed_tests"]) == (1, "failed", ["test_two.py::test_wrong"])
    assert "assert (6 * 7) == 43" in output
    assert "stopped at its limit of 6 s" in output


@pytest.mark.slow
def test_make_runs_a_real_part_with_the_callers_path_folder_and_limit(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    arguments = f"ARGS=--parts attention --limits attention=200 --allow-cpu --out {tmp_path / 'out'}"
    subprocess.run(["make", "gpu-check", arguments], cwd=ROOT, env=os.environ | {"PYTHONPATH": tmp_path}, check=True)
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    part = report["parts"]["attention"]
    assert (report["version"], part["verdict"], part["limit_s"]) == (1, "passed", 200)
    assert report["machine"]["versions"]["torch"]
    assert "TFLOP/s" in {figure["unit"] for figure in part["figures"]}
    assert (tmp_path / "imported").exists()


def test_limits_can_be_raised_and_the_default_ones_fit_in_nine_and_a_half_minutes():
    parts = choose_parts(["links", "tune"], 2, {"tune": 500})
    assert [part.limit_s for part in parts.values()] == [2 * PARTS["links"].limit_s, 500]
    assert sum(part.limit_s for part in PARTS.values() if part.is_default) < 570
