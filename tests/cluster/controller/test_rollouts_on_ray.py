"""The commands that deploy, on a detached cluster with a real Ray, under load."""

import os
import signal

import pytest

from bench.harness.checked_streams import Streams, bits, varied_requests
from moesaic.router.client import Client
from tests.support.checkpoints import write_granite
from tests.support.clusters import wait_for
from tests.support.detached import detached
from tests.support.exactness import one_by_one
from tests.support.families import write_family
from tests.support.processes import moesaic

pytestmark = pytest.mark.slow

SETTINGS = ["router={grpc_port: 0, http_port: 0, model_name: chat}", "attention={kv_cache: 64MiB, threads: 1}"]
SETTINGS += ["experts={workers: 1, threads: 1}", "log.level=warning"]
REQUESTS = varied_requests([[5, 6, 7], list(range(40))], max_tokens=100)


def test_weights_are_split_replaced_and_removed_while_every_stream_keeps_its_own(tmp_path):
    first = write_granite(tmp_path / "first")
    second = write_family(tmp_path / "second", "olmoe")
    broken = write_granite(tmp_path / "broken")
    (broken / "tokenizer.json").write_text("{}")
    with detached(first, SETTINGS) as started, Client(started.address) as client:

        def command(*arguments):
            return moesaic(*arguments, "--address", started.address)

        def pinned(deployment):
            return Streams(client, [(prompt, options | {"model": deployment}) for prompt, options in REQUESTS])

        with pinned("chat@1") as old:
            failed = command("deploy", broken, "--name", "chat")
            assert failed.returncode == 1
            assert "chat@2 was not deployed, and nothing has changed" in failed.stderr
            added = command("deploy", second, "--name", "chat", "--share", "0.5", "--set", "experts.workers=0")
            assert added.returncode == 0, added.stderr
            with pinned("chat@3") as new:
                [worker] = [own for own in client.status().workers if own.deployment == "chat@3"]
                for pid in (client.status().controller.pid, worker.pid):
                    os.kill(pid, signal.SIGKILL)
                wait_for(lambda: "attention-1@3" in [own.id for own in client.status().workers], 100, 0.1)
                new.await_turn()
            assert {client.generate("a", max_tokens=1).deployment for _ in range(40)} == {"chat@1", "chat@3"}
        assert (old.faults, new.faults) == ([], [])
        assert "50%" in command("status").stdout

        assert command("deploy", second).returncode == 0
        wait_for(lambda: [own.id for own in client.status().workers] == ["attention-1@3"], 100, 0.1)
        answers = [bits(client.generate(prompt, **options)) for prompt, options in REQUESTS]
        assert answers == one_by_one(second, REQUESTS)
        assert "chat@3 is the last deployment" in command("undeploy", "chat").stderr
        assert command("deploy", first, "--name", "other", "--set", "experts.workers=0").returncode == 0
        assert command("undeploy", "chat").returncode == 0
        assert (client.describe().deployment, client.status().model) == ("other@5", "other")
        assert command("stop").returncode == 0
