"""The client's own distribution, which is built from deploy/client."""

import os
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.version import __version__
from tests.support.scripted import FILLER, ScriptedCluster
from tests.support.tokenizers import byte_level, write_tokenizer

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "deploy" / "client"
SETTINGS = tomllib.loads((PACKAGE / "pyproject.toml").read_text())

LIST_SOURCES = """
import sys, moesaic.router.client
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("moesaic.")), sep="\\n")
"""
GENERATE = """
import asyncio, sys
from importlib import metadata, util
from moesaic.router.client import AsyncClient, Client

assert not any(map(util.find_spec, ["torch", "ray", "numpy", "pydantic", "moesaic.router.server"]))

async def generate():
    async with AsyncClient(sys.argv[1]) as client:
        return await client.generate("a", max_tokens=3)

with Client(sys.argv[1]) as client:
    [answer] = client.generate_many(["a"], max_tokens=3)
assert answer == asyncio.run(generate())
print(metadata.version("moesaic-client"), *answer.token_ids)
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def lend_dependencies(name, packages):
    """Link into `packages` what the distribution there asks for, out of this environment."""
    waiting = list(next(metadata.distributions(name=name, path=[str(packages)])).requires)
    while waiting:
        requirement = Requirement(waiting.pop())
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        distribution = metadata.distribution(requirement.name)
        waiting += distribution.requires or ()
        for file in distribution.files:
            if ".." not in file.parts and not (packages / file).is_symlink():
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                (packages / file).symlink_to(file.locate())


def test_it_lists_every_module_that_the_client_imports():
    listed = {(PACKAGE / source).resolve() for source in SETTINGS["tool"]["scikit-build"]["wheel"]["force-include"]}
    imported = {Path(line).resolve() for line in run(sys.executable, "-c", LIST_SOURCES).splitlines()}
    assert [path for path in imported if path not in listed and path.parent not in listed] == []


def test_it_asks_for_the_same_releases_as_the_whole_product():
    whole = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(SETTINGS["project"]["dependencies"]) < set(whole["dependencies"])
    assert SETTINGS["project"]["requires-python"] == whole["requires-python"]


@pytest.mark.slow
def test_it_generates_in_an_environment_without_torch_or_ray(tmp_path):
    environment = tmp_path / "environment"
    python = environment / "bin" / "python"
    pip = (sys.executable, "-m", "pip")
    run(*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", PACKAGE, "--wheel-dir", tmp_path)
    [wheel] = tmp_path.glob("*-py3-none-any.whl")
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    run(*pip, "--python", python, "install", "--no-deps", "--no-index", wheel)
    lend_dependencies("moesaic-client", next(environment.glob("lib/*/site-packages")))
    run(*pip, "--python", python, "check")

    tenant = Tenant("ann", "ann-key-1")
    with ScriptedCluster(write_tokenizer(tmp_path, byte_level()), router={"tenants": (tenant,)}) as cluster:
        output = run(python, "-I", "-c", GENERATE, cluster.address, env=os.environ | {"MOESAIC_API_KEY": tenant.key})
    assert output.split() == [__version__, *[str(FILLER)] * 3]
