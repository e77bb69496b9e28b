"""A detached cluster whose model is described at a real one's length, and what its next controller inherits."""

import itertools
import json
import os
import pickle
import signal
import string

import pytest

from bench.harness.checked_streams import await_settled, kill
from moesaic.protos.contracts.grammar_vocabulary import LARGE_VOCABULARY
from moesaic.router.client import AuthenticationError, Client, UnavailableError
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import write_granite
from tests.support.clusters import bits, wait_for
from tests.support.detached import detached
from tests.support.own_ray import OwnRay
from tests.support.tokenizers import byte_level, write_tokenizer

pytestmark = pytest.mark.slow

OPTIONS = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 2}
RAYS_INLINE_BYTES = 100 << 10  # a larger value goes through its object store
KEYS = [f"sk-tenant-{number}-{'k' * 500}" for number in range(250)]  # together, more than that
FALLBACK_KEY = "sk-fallback"
WORDS = ["".join(letters) for letters in itertools.product(string.ascii_letters, *[string.ascii_lowercase] * 2)]


def write_keys(path, keys):
    tenants = {f"t{number}": {"key": key, "admin": True} for number, key in enumerate(keys)}
    path.write_text(json.dumps({"tenants": tenants}))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, home = tmp_path_factory.mktemp("wide"), tmp_path_factory.mktemp("home")
    write_granite(folder, num_hidden_layers=24, num_local_experts=32, vocab_size=LARGE_VOCABULARY + 1)
    write_tokenizer(folder, byte_level(WORDS))
    assert len(pickle.dumps(open_model(folder))) > RAYS_INLINE_BYTES
    write_keys(home / "keys.yaml", KEYS)
    (home / "fallback.key").write_text(FALLBACK_KEY)
    with OwnRay(home) as ray:
        settings = [
            f"router={{grpc_port: 0, http_port: 0, keys_file: {home}/keys.yaml}}",
            f"router.fallback={{address: '127.0.0.1:1', key_file: {home}/fallback.key}}",
            f"log.file={home}/log.jsonl",
            "attention.kv_cache=64MiB",
            "experts.workers=0",
        ]
        with (
            detached(folder, settings, "--ray-address", ray.address, env=ray.env) as cluster,
            Client(cluster.address, api_key=KEYS[-1]) as cluster.client,
        ):
            cluster.ray, cluster.home = ray, home
            cluster.expected = bits(cluster.client.generate("hello", **OPTIONS))
            yield cluster


def await_status(cluster, condition):
    def holds():
        try:
            return condition(cluster.client.status())
        except UnavailableError:  # while it has no router
            return False

    wait_for(holds, 100, 0.1)


def replace_controller(cluster):
    before = cluster.client.status().controller
    os.kill(before.pid, signal.SIGKILL)
    wait_for(lambda: cluster.client.status().controller.epoch > before.epoch, 100)


def test_the_controller_of_a_model_of_real_size_is_replaced(cluster):
    replace_controller(cluster)
    assert bits(cluster.client.generate("hello", **OPTIONS)) == cluster.expected
    assert "constructor arguments" not in cluster.log.read_text()


def test_the_vocabulary_takes_no_room_in_the_object_store(cluster):
    assert cluster.client.generate("a", json_schema={"type": "boolean"}).text in ("true", "false")
    assert cluster.ray.object_store().count(f'"{WORDS[-1]}"'.encode()) == 0


def test_ray_stores_no_key_and_no_secret(cluster):
    saved = b"".join(cluster.ray.saved_values())
    assert b"attention-" in saved
    for store in (saved, cluster.ray.object_store()):
        assert (store.count(b"sk-tenant"), store.count(FALLBACK_KEY.encode())) == (0, 0)
    [state] = [pickle.loads(value) for value in cluster.ray.saved_values() if not value.isdigit()]
    layout = state.default_deployment.layout
    workers = [*layout.workers, *(worker.layout for worker in state.active_workers)]
    assert {state.router_settings.secret, *(worker.settings.secret for worker in workers)} == {""}


def test_a_new_controller_gives_new_hosts_the_keys_and_the_secret_of_the_old(cluster):
    write_keys(cluster.home / "keys.yaml", ["sk-written-later"])
    try:
        replace_controller(cluster)
        await_settled(cluster.client, without=kill(cluster.client, "attention"))
        assert bits(cluster.client.generate("hello", **OPTIONS)) == cluster.expected
        os.kill(router := cluster.client.status().routers[0].pid, signal.SIGKILL)
        await_status(cluster, lambda status: status.ready and router not in [own.pid for own in status.routers])
    finally:
        write_keys(cluster.home / "keys.yaml", KEYS)
    assert bits(cluster.client.generate("hello", **OPTIONS)) == cluster.expected
    with Client(cluster.address, api_key="sk-written-later") as stranger, pytest.raises(AuthenticationError):
        stranger.generate("hello", **OPTIONS)


def test_with_every_router_lost_too_the_keys_come_from_their_file_and_the_secret_from_a_worker(cluster):
    before = cluster.client.status()
    os.kill(before.controller.pid, signal.SIGKILL)
    os.kill(before.routers[0].pid, signal.SIGKILL)
    await_status(cluster, lambda status: status.ready and status.controller.epoch > before.controller.epoch)
    assert [worker.pid for worker in cluster.client.status().workers] == [worker.pid for worker in before.workers]
    assert bits(cluster.client.generate("hello", **OPTIONS)) == cluster.expected
    with Client(cluster.address) as stranger, pytest.raises(AuthenticationError):
        stranger.generate("hello", **OPTIONS)


def test_the_controllers_events_are_json_lines_in_the_log_file(cluster):
    def resizes():
        lines = map(json.loads, (cluster.home / "log.jsonl").read_text().splitlines())
        return [(own["process"], own["before"], own["after"]) for own in lines if own["event"] == "pool resized"]

    cluster.client.scale(attention=2)
    cluster.client.scale(attention=1)
    await_settled(cluster.client)
    wait_for(lambda: resizes() == [("controller", 1, 2), ("controller", 2, 1)])
