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

from bench.serving import Serving
from moesaic.cluster.runtime.ray_session import isolate
from moesaic.router.client import Client
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import edit_json, write_granite
from tests.support.clusters import wait_for
from tests.support.compressed import QUANTIZABLE
from tests.support.hubs import COMMIT, Hub

OTHER_COMMIT = "d" * 40
IMPATIENT = "fetch_model({!r}, stall_timeout_s=3).folder"


@pytest.fixture
def hub(tiny, tmp_path):
    with Hub(tiny, tmp_path) as server:
        yield server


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
    assert hub.fetch().stdout.strip() == str(snapshot)
    assert {path.name for path in snapshot.iterdir()} == {path.name for path in hub.folder.iterdir()}
    assert hub.weight_bytes_sent == 0


@pytest.mark.slow
def test_a_cache_that_another_program_filled_is_used_when_the_hub_is_out_of_reach(hub):
    snapshot = shutil.copytree(hub.folder, hub.cache / "snapshots" / COMMIT)
    hub.interfere = lambda request: (503, {}, b"")
    assert hub.fetch(call=f"fetch_model({{!r}}, '{COMMIT}', 1).folder").stdout.strip() == str(snapshot)


@pytest.mark.slow
def test_a_busy_hub_is_asked_again(hub):
    busy = {"GET /api/models/org/tiny": 429, f"GET /org/tiny/resolve/{COMMIT}/model.safetensors": 503}

    def refuse_once(request):
        status = busy.pop(f"{request.command} {request.path}", None)
        return status and (status, {"Retry-After": 1}, b"")

    hub.interfere = refuse_once
    assert (result := hub.fetch()).stdout.strip().endswith(COMMIT), result.stderr
    assert not busy


@pytest.mark.slow
def test_a_hub_that_stays_busy_is_given_up_with_its_answer(hub):
    hub.interfere = lambda request: (503, {}, b"")
    assert "no progress for 3 s (stall_timeout_s); the last error was that the hub answered 503" in (
        hub.fetch(call=IMPATIENT).stderr
    )


def test_a_gated_model_asks_for_a_token(hub):
    def gate(request):
        if "/resolve/" in request.path and request.headers.get("Authorization") != "Bearer hf_made_up":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        return None

    hub.interfere = gate
    assert "is gated and needs a token: ask for access on its page, then set HF_TOKEN" in hub.fetch().stderr


@pytest.mark.slow
@pytest.mark.parametrize("where", ["the listing", "the weights"])
def test_a_download_that_hangs_is_given_up_and_leaves_nothing(hub, where):
    if where == "the weights":
        hang_half_way(hub)
    else:
        hub.interfere = lambda request: hub.closing.wait() and None
    assert "no progress for 3 s (stall_timeout_s)" in hub.fetch(call=IMPATIENT).stderr
    assert not partial_files(hub)


@pytest.mark.slow
def test_a_slow_download_is_no_stall(hub):
    def trickle(connection, body):
        for start in range(0, len(body), piece := len(body) // 9):
            hub.closing.wait(0.5)
            connection.write(body[start : start + piece])

    hub.send_weights = trickle
    assert (result := hub.fetch(call=IMPATIENT)).stdout.strip().endswith(COMMIT), result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_download_that_is_ended_leaves_no_file_and_no_process(hub, number):
    hang_half_way(hub)
    # A shell's background jobs inherit an ignored SIGINT.
    with subprocess.Popen(["env", "--default-signal=INT", *hub.command()], env=hub.env) as process:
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
    assert hub.fetch().stdout.strip().endswith(COMMIT)
    assert not partial_files(hub)


@pytest.mark.slow
def test_convert_takes_a_revision(hub, tmp_path):
    hub.commits[OTHER_COMMIT] = write_granite(tmp_path / "tagged", **QUANTIZABLE)
    edit_json(tmp_path / "tagged" / "generation_config.json", top_k=7)
    hub.refs["v1"] = OTHER_COMMIT
    command = [sys.executable, "-m", "moesaic.cluster", "convert", "org/tiny", tmp_path / "out", "--quantization=int8"]
    subprocess.run([*command, "--revision=v1"], env=hub.env, check=True)
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text())["top_k"] == 7
    assert "it has no revision 'v2'" in hub.fetch(call="fetch_model({!r}, 'v2')").stderr


@pytest.mark.slow
def test_a_node_completes_its_own_cache_with_what_the_head_has(hub):
    snapshot = hub.cache / "snapshots" / COMMIT
    shutil.copytree(hub.folder, snapshot, ignore=shutil.ignore_patterns("generation_config.json"))
    result = hub.fetch(call=f"local_copy({{!r}}, Path('{snapshot}'), True, files=['generation_config.json'])")
    assert (snapshot / "generation_config.json").exists(), result.stderr


def test_a_head_knows_a_model_by_its_headers_and_the_hubs_hashes(hub, tmp_path):
    hub.commits[COMMIT] = write_granite(tmp_path / "sharded", save_options={"max_shard_size": "500KB"})
    whole = open_model(hub.commits[COMMIT])
    call = "(m := fetch_model({0!r}, weights=False)).fingerprint, m.weights.dense_bytes(4)"
    call += ", local_copy({0!r}, m.folder, False) == m.folder"
    result = hub.fetch(call=call)
    assert result.stdout.strip() == f"{whole.fingerprint} {whole.weights.dense_bytes(4)} True", result.stderr
    assert 0 < hub.weight_bytes_sent < 10_000
    assert (hub.fetch(call=call).stdout, hub.paths) == (result.stdout, [])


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
    assert hub.fetch().returncode == 0
    assert record.stat().st_mtime_ns == written_ns
    assert hashlib.sha256((hub.folder / "model.safetensors").read_bytes()).hexdigest() in record.read_text()
