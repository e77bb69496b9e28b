"""The package, built and installed as a user would, serves from outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from bench.serving import Serving
from moesaic.router.client import Client

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A git repository of the working tree as it stands."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache", "build"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *arguments, cwd=copy)
    return copy


@pytest.fixture
def environment(tmp_path):
    """A new environment that borrows this one's dependencies, but not its editable Moesaic."""
    folder = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


def pip(environment, *arguments, **options):
    run(
        environment / "bin" / "python",
        "-m",
        "pip",
        *arguments,
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        **options,
    )


def serve_once(environment, tiny):
    where = run(environment / "bin" / "python", "-c", "import moesaic.workers as w; print(w.__file__)", cwd=tiny)
    assert where.startswith(str(environment))
    serving = Serving(str(tiny), command=[environment / "bin" / "moesaic"], settings={"experts.workers": 1})
    with serving, Client(serving.wait_until_ready().address) as client:
        assert len(client.generate("hello", max_tokens=3, ignore_eos=True).token_ids) == 3
        attention = client.status().workers[0]
        return attention.kernels, attention.links["expert-0"], serving.output


def test_from_a_git_url(source, environment, tiny):
    pip(environment, "install", "--ignore-installed", f"git+file://{source}", "-C", "cmake.build-type=Debug")
    kernels, link, output = serve_once(environment, tiny)
    assert kernels != "reference"
    assert link == "shm"
    assert "warning" not in output


def test_from_a_wheel_built_without_a_compiler(source, environment, tiny, tmp_path):
    pip(environment, "wheel", source, "--wheel-dir", tmp_path / "dist", env=os.environ | {"CXX": "/absent/c++"})
    pip(environment, "install", "--ignore-installed", *(tmp_path / "dist").glob("*.whl"))
    kernels, link, output = serve_once(environment, tiny)
    assert (kernels, link) == ("reference", "gloo")
    assert "without a C++ compiler" in output
