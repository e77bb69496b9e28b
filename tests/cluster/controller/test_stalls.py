"""A real cluster whose workers read from a simulated disk that is slow, hangs or fails."""

import os
import shutil
import subprocess
import sys

import pytest

from bench.harness.checked_streams import await_settled, ready_workers
from bench.serving import Serving
from moesaic.router.client import Client
from tests.support.clusters import bits, wait_for
from tests.support.processes import moesaic

pytestmark = pytest.mark.slow

STALL_S = 5
OPTIONS = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 2}
DISK = """
import errno, os, pathlib, threading, time

def preadv(*arguments, read=os.preadv):
    state = pathlib.Path(__file__).with_name("state").read_text()
    if state == "hangs":
        threading.Event().wait()
    if state == "fails":
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    if state == "slow":
        time.sleep(0.5)
    return read(*arguments)

os.preadv = preadv
"""


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    (folder / "sitecustomize.py").write_text(DISK)
    (folder / "state").write_text("")
    settings = {"experts.workers": 1, "attention.kv_cache": "64MiB", "stall_timeout_s": STALL_S}
    with (
        Serving(str(tiny), settings=settings, env=os.environ | {"PYTHONPATH": str(folder)}) as serving,
        Client(serving.wait_until_ready().address) as serving.client,
    ):
        serving.disk, serving.expected = folder / "state", bits(serving.client.generate("hello", **OPTIONS))
        yield serving


@pytest.fixture
def client(cluster):
    yield cluster.client
    assert bits(cluster.client.generate("hello", **OPTIONS)) == cluster.expected
    cluster.disk.write_text("")
    cluster.client.scale(attention=1, experts=1)
    await_settled(cluster.client)


def losses(client, role):
    return client.status().scaling.pools[role].lost


@pytest.mark.parametrize(
    ("state", "option", "cause"),
    [
        ("fails", "--attention", "Input/output error"),
        ("hangs", "--attention", f"no progress in loading the weights for {STALL_S} s"),
        ("hangs", "--experts", f"no progress in moving experts for {STALL_S} s"),
    ],
)
def test_scale_and_status_say_why_they_wait_until_the_disk_is_back(cluster, client, tmp_path, state, option, cause):
    cluster.disk.write_text(state)
    command = [sys.executable, "-m", "moesaic.cluster", "scale", option, "2", "--address", cluster.address]
    with (said := tmp_path / "said").open("w") as output, subprocess.Popen(command, stdout=output) as scale:
        try:
            wait_for(lambda: cause in said.read_text(), 60)
            assert cause in moesaic("status", "--address", cluster.address).stdout
            cluster.disk.write_text("")
            assert scale.wait(100) == 0
        finally:
            scale.kill()
    wait_for(lambda: not any(pool.last_loss for pool in client.status().scaling.pools.values()))


def test_a_move_that_is_slow_but_advances_may_outlast_the_timeout(cluster, client):
    lost = losses(client, "expert")
    cluster.disk.write_text("slow")  # for each of 12 experts, one after another
    client.scale(experts=2)
    wait_for(lambda: "loading a share of the experts" in [worker.activity for worker in client.status().workers], 60)
    wait_for(lambda: len(ready_workers(client, "expert")) == 2, 100)
    assert losses(client, "expert") == lost


def test_serve_gives_up_on_a_checkpoint_that_it_cannot_read(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "hung", ignore=shutil.ignore_patterns("*.safetensors"))
    os.mkfifo(folder / "model.safetensors")
    with Serving(str(folder), settings={"stall_timeout_s": 1}) as serving:
        assert serving.process.wait(90) == 1
        assert serving.output.endswith(f"error: reading {folder} made no progress for 1 s (stall_timeout_s)\n")
