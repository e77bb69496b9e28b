"""Downloads from a hub that is busy, gated or hung, into a cache that is incomplete. The hub is a stand-in."""

import hashlib
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from bench.serving import Serving
from moesaic.cluster.cli import app
from moesaic.cluster.download.model_folder import fetch_model, local_copy
from moesaic.cluster.runtime.ray_session import isolate
from moesaic.protos.errors import CheckpointError
from moesaic.router.client import Client
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import edit_json, write_granite
from tests.support.clusters import wait_for
from tests.support.compressed import QUANTIZABLE
from tests.support.hubs import COMMIT, MODEL

OTHER_COMMIT = "d" * 40
STALL_TIMEOUT_S = 2
STALLED = r"no progress for 2 s \(stall_timeout_s\)"


def hang_half_way(hub):
    def send(connection, body):
        connection.write(body[: len(body) // 2])
        hub.closing.wait()

    hub.send_weights = send


def partial_files(hub):
    return list(hub.cache.rglob("*.incomplete"))


@pytest.mark.parametrize("missing", ["tokenizer*", pytest.param("generation_config.json", marks=pytest.mark.slow)])
def test_a_cache_that_another_program_filled_in_part_is_completed_at_its_own_commit(hub, missing):
    snapshot = shutil.copytree(hub.folder, hub.cache / "snapshots" / COMMIT, ignore=shutil.ignore_patterns(missing))
    (hub.cache / "refs").mkdir()
    (hub.cache / "refs" / "main").write_text(COMMIT)
    hub.commits[OTHER_COMMIT] = hub.folder
    hub.refs["main"] = OTHER_COMMIT
    assert fetch_model(MODEL).folder == snapshot
    assert {path.name for path in snapshot.iterdir()} == {path.name for path in hub.folder.iterdir()}
    assert hub.weight_bytes_sent == 0


@pytest.mark.slow
def test_a_cache_that_another_program_filled_is_used_when_the_hub_is_out_of_reach(hub):
    snapshot = shutil.copytree(hub.folder, hub.cache / "snapshots" / COMMIT)
    hub.interfere = lambda request: (503, {}, b"")
    assert fetch_model(MODEL, COMMIT, stall_timeout_s=1).folder == snapshot


@pytest.mark.slow
def test_a_busy_hub_is_asked_again(hub):
    busy = {"GET /api/models/org/tiny": 429, f"GET /org/tiny/resolve/{COMMIT}/model.safetensors": 503}

    def refuse_once(request):
        status = busy.pop(f"{request.command} {request.path}", None)
        return status and (status, {"Retry-After": 1}, b"")

    hub.interfere = refuse_once
    assert fetch_model(MODEL).folder.name == COMMIT
    assert not busy


@pytest.mark.slow
def test_a_hub_that_stays_busy_is_given_up_with_its_answer(hub):
    hub.interfere = lambda request: (503, {}, b"")
    with pytest.raises(CheckpointError, match=f"{STALLED}; the last error was that the hub answered 503"):
        fetch_model(MODEL, stall_timeout_s=STALL_TIMEOUT_S)


def test_a_gated_model_asks_for_a_token(hub):
    def gate(request):
        if "/resolve/" in request.path and request.headers.get("Authorization") != "Bearer hf_made_up":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        return None

    hub.interfere = gate
    with pytest.raises(CheckpointError, match="gated and needs a token: ask for access on its page, then set HF_TOKEN"):
        fetch_model(MODEL)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["the listing", "the weights"])
def test_a_download_that_hangs_is_given_up_and_leaves_nothing(hub, where):
    if where == "the weights":
        hang_half_way(hub)
    else:
        hub.interfere = lambda request: hub.closing.wait() and None
    with pytest.raises(CheckpointError, match=STALLED):
        fetch_model(MODEL, stall_timeout_s=STALL_TIMEOUT_S)
    assert not partial_files(hub)


@pytest.mark.slow
def test_a_slow_download_is_no_stall(hub):
    def trickle(connection, body):
        for start in range(0, len(body), piece := len(body) // 9):
            hub.closing.wait(STALL_TIMEOUT_S / 6)
            connection.write(body[start : start + piece])

    hub.send_weights = trickle
    assert fetch_model(MODEL, stall_timeout_s=STALL_TIMEOUT_S).folder.name == COMMIT


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_download_that_is_ended_leaves_no_file_and_no_process(hub, number):
    hang_half_way(hub)
    program = f"from moesaic.cluster.download.model_folder import fetch_model; fetch_model('{MODEL}')"
    # A shell's background jobs inherit an ignored SIGINT.
    with subprocess.Popen(["env", "--default-signal=INT", sys.executable, "-c", program], env=hub.env) as process:
        try:
            wait_for(lambda: hub.weight_bytes_sent, timeout_s=90)
            assert partial_files(hub)
            children = psutil.Process(process.pid).children()
            process.send_signal(number)
            wait_for(lambda: not partial_files(hub))
            wait_for(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
        finally:
            process.kill()


@pytest.mark.slow
def test_what_a_lost_machine_left_is_removed_by_the_next_download(hub):
    (hub.cache / "blobs").mkdir(parents=True)
    (hub.cache / "blobs" / f"{'a' * 64}.0123abcd.incomplete").write_bytes(b"half")
    assert fetch_model(MODEL).folder.name == COMMIT
    assert not partial_files(hub)


@pytest.mark.slow
def test_convert_takes_a_revision(hub, tmp_path):
    hub.commits[OTHER_COMMIT] = write_granite(tmp_path / "tagged", **QUANTIZABLE)
    edit_json(tmp_path / "tagged" / "generation_config.json", top_k=7)
    hub.refs["v1"] = OTHER_COMMIT
    arguments = ["convert", MODEL, str(tmp_path / "out"), "--quantization=int8", "--revision=v1"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text())["top_k"] == 7
    with pytest.raises(CheckpointError, match="it has no revision 'v2'"):
        fetch_model(MODEL, "v2")


@pytest.mark.slow
def test_a_node_completes_its_own_cache_with_what_the_head_has(hub):
    snapshot = hub.cache / "snapshots" / COMMIT
    shutil.copytree(hub.folder, snapshot, ignore=shutil.ignore_patterns("generation_config.json"))
    local_copy(MODEL, snapshot, weights=True, files=["generation_config.json"])
    assert (snapshot / "generation_config.json").exists()


def test_a_head_knows_a_model_by_its_headers_and_the_hubs_hashes(hub, tmp_path):
    hub.commits[COMMIT] = write_granite(tmp_path / "sharded", save_options={"max_shard_size": "500KB"})
    whole = open_model(hub.commits[COMMIT])
    for _ in range(2):
        hub.paths.clear()
        model = fetch_model(MODEL, weights=False)
        assert (model.fingerprint, model.weights.dense_bytes(4)) == (whole.fingerprint, whole.weights.dense_bytes(4))
        assert local_copy(MODEL, model.folder, weights=False) == model.folder
        assert 0 < hub.weight_bytes_sent < 10_000
    assert not hub.paths  # the second time, the headers came from the cache


@pytest.mark.slow
def test_on_a_joined_cluster_only_the_workers_node_downloads_the_weights(hub, tmp_path):
    """Ray's processes have a cache of their own, as on another machine."""
    (home := tmp_path / "home").mkdir()
    env = hub.env | isolate(home)
    code = (
        "import ray, sys, tempfile; folder = tempfile.TemporaryDirectory(dir='/tmp');"
        "ray.init('local', include_dashboard=False, object_store_memory=80 << 20, _temp_dir=folder.name);"
        "print(ray.get_runtime_context().gcs_address, flush=True); sys.stdin.read(); ray.shutdown()"
    )
    node_env = env | {"HF_HOME": str(tmp_path / "node")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", code], env=node_env, text=True, **pipes) as ray,
        Serving("org/tiny", "--ray-address", ray.stdout.readline().strip(), env=env) as serving,
        Client(serving.wait_until_ready().address) as client,
    ):
        assert len(client.generate("hello", max_tokens=3, ignore_eos=True).token_ids) == 3
    assert not list(hub.cache.rglob("*.safetensors"))
    assert len(list((tmp_path / "node").rglob("*.safetensors"))) == 1


@pytest.mark.slow
def test_a_download_needs_no_hashing_and_no_terminal(hub):
    program = (
        "from moesaic.cluster.download.supervisor import *; download(DownloadRequest('org/tiny', None, ['*']), 60)"
    )
    with Path("/dev/full").open("w") as full:
        subprocess.run([sys.executable, "-c", program], env=hub.env, stderr=full, check=True, timeout=90)
    [record] = Path(hub.env["XDG_CACHE_HOME"]).rglob("*.digest")
    written_ns = record.stat().st_mtime_ns
    fetch_model(MODEL)
    assert record.stat().st_mtime_ns == written_ns
    assert hashlib.sha256((hub.folder / "model.safetensors").read_bytes()).hexdigest() in record.read_text()
