"""`moesaic serve` and the other commands, as processes, on a real Ray."""

import contextlib
import ipaddress
import itertools
import json
import os
import re
import shutil
import signal
import socket
import string
import subprocess
import sys
from pathlib import Path

import openai
import psutil
import pytest

from bench.harness import grpc_load
from bench.harness.device import ON_GPU
from bench.serving import Serving
from moesaic.cluster.runtime.ray_session import isolate
from moesaic.router.client import Client, UnavailableError
from tests.support.checkpoints import write_granite
from tests.support.clusters import LOOPBACK, bits, http_get, start_cluster, wait_for
from tests.support.processes import assert_nothing_left_after, moesaic
from tests.support.tokenizers import byte_level, write_tokenizer

OPTIONS = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 2}


def pids(client):
    return {worker.id: worker.pid for worker in client.status().workers}


def open_stream(client):
    stream = client.stream([5], ignore_eos=True)
    next(stream)
    return stream


class TestDefaultCluster:
    @pytest.fixture(scope="class")
    @classmethod
    def serving(cls, tiny):
        with Serving(str(tiny)) as serving:
            yield serving.wait_until_ready()

    @pytest.fixture
    def client(self, serving):
        with Client(serving.address) as client:
            yield client

    def test_it_gives_the_bits_of_a_single_process(self, client, tiny):
        with start_cluster(tiny) as colocated:
            assert bits(client.generate("hello", **OPTIONS)) == bits(colocated.client.generate("hello", **OPTIONS))

    def test_status_lists_the_workers_and_the_start_named_their_kernels(self, serving):
        status = json.loads(moesaic("status", "--json", "--address", serving.address).stdout)
        assert status["ready"] is True
        assert [(w["role"], w["state"], w["node"], w["experts"]) for w in status["workers"]] == [
            ("attention", "ready", LOOPBACK, 0),
            ("expert", "ready", LOOPBACK, 12),
            ("expert", "ready", LOOPBACK, 12),
        ]
        for worker in status["workers"]:
            assert psutil.Process(worker["pid"]).nice() == psutil.Process().nice()
            assert re.search(f"{worker['id']} .* {worker['kernels']} ", serving.output)
        assert "attention-0 to expert-0, expert-1: shm" in serving.output
        assert "expert-1" in moesaic("status", "--address", serving.address).stdout
        assert http_get(f"{serving.http_url}/health")[0] == 200

    def test_generate_and_chat_print_the_answer(self, serving, client):
        common, question = ["--address", serving.address, "--max-tokens", 6], {"role": "user", "content": "hi"}

        def answer(prompt):
            return client.generate(prompt, max_tokens=6, temperature=0).text

        first = answer([question])
        second = answer([question, {"role": "assistant", "content": first}, question])
        assert moesaic("generate", "hi", *common).stdout == f"{first}\n"
        assert moesaic("generate", "-", "--raw", *common, stdin="hi").stdout == f"{answer('hi')}\n"
        assert "the prompt is not UTF-8" in moesaic("generate", "-", *common, stdin="caf\udce9").stderr
        assert moesaic("chat", *common, stdin="hi\nhi\n/clear\nhi\n").stdout.endswith(
            f"> {first}\n> {second}\n> > {first}\n> \n"
        )

    def test_openais_client_works_and_its_request_id_reaches_the_workers_log(self, serving, tiny):
        with openai.OpenAI(
            base_url=f"{serving.http_url}/v1", api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False)
        ) as web:
            reply = web.completions.create(model=str(tiny), prompt="hi", max_tokens=2)
        for process in ("router", "attention-0"):
            wait_for(lambda process=process: re.search(f'"process": "{process}".*{reply._request_id}', serving.output))

    def test_a_trace_shows_every_worker_and_layer(self, serving, client, tmp_path):
        command = ["trace", tmp_path / "trace.json", "--address", serving.address, "--steps", 2]
        assert "send requests while tracing" in moesaic(*command, "--wait-s", 0.1).stderr
        with contextlib.closing(client.stream([5], ignore_eos=True, n=4)) as stream:
            next(stream)
            moesaic(*command).check_returncode()
        events = json.loads(command[1].read_text())["traceEvents"]
        assert {e["args"]["name"] for e in events if e["name"] == "process_name"} == set(pids(client))
        spans = sorted((event for event in events if event["ph"] == "X"), key=lambda event: event["ts"])
        layers = [span["args"] for span in spans if span["name"] == "attention"]
        assert [layer["layer"] for layer in layers if layer["micro_batch"] == 0] == [0, 1, 2] * 2
        assert {span["name"] for span in spans} == {"attention", "experts", "head and sampling"}

    def test_a_refusal_is_one_line(self, serving):
        result = moesaic("generate", "hi", "--temperature", -1, "--address", serving.address)
        assert (result.returncode, result.stderr) == (
            1,
            "error: temperature must be a finite number of at least 0, not -1.0\n",
        )

    def test_the_load_generator_counts_every_token(self, serving):
        run = grpc_load.send(serving.address, [[5] * 9] * 6 + [[-1]], 4, [index / 50 for index in range(7)])
        assert (round(run.tokens_per_s * run.wall_s), run.errors) == (24, {"InvalidRequestError": 1})

    def test_every_socket_is_on_loopback(self, serving):
        root = psutil.Process(serving.process.pid)
        sockets = [s for process in (root, *root.children(recursive=True)) for s in process.net_connections("inet")]
        assert len(sockets) > 20
        hosts = {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}
        assert all(ipaddress.ip_address(host).is_loopback for host in hosts), hosts

    def test_no_other_user_can_enter_the_private_rays_folder(self, serving):
        [raylet] = [child for child in psutil.Process(serving.process.pid).children() if child.name() == "raylet"]
        [option] = [own for own in raylet.cmdline() if own.startswith("--raylet_socket_name=")]
        [folder] = [own for own in Path(option.partition("=")[2]).parents if own.name.startswith("moesaic-")]
        assert oct(folder.stat().st_mode & 0o777) == "0o700"

    def test_stop_drains_and_a_signal_cuts_that_short_and_nothing_is_left(self, serving, client):
        short, long = client.stream([5], max_tokens=200, ignore_eos=True), open_stream(client)
        next(short)
        client.stop()
        assert len(list(short)) == 199
        wait_for(lambda: client.status().draining)
        assert_nothing_left_after(serving, lambda: os.killpg(serving.process.pid, signal.SIGINT))
        with pytest.raises(UnavailableError, match="stopping"):
            list(long)
        assert "Traceback" not in serving.output


def has_child(serving, name):
    for child in psutil.Process(serving.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.name().startswith(name):
                return True
    return False


@pytest.mark.parametrize(
    "process",
    ["gcs_server", pytest.param("ray::ActorHost", marks=pytest.mark.slow)],
    ids=["while Ray starts", "while workers load"],
)
def test_ctrl_c_during_the_start_leaves_nothing(tiny, process):
    with Serving(str(tiny)) as serving:
        wait_for(lambda: has_child(serving, process), timeout_s=100)
        assert_nothing_left_after(serving, lambda: os.killpg(serving.process.pid, signal.SIGINT))
        assert "Ready" not in serving.output
        assert "Traceback" not in serving.output


@pytest.mark.slow
def test_sigkill_leaves_nothing(tiny):
    with Serving(str(tiny), settings={"experts.workers": 1}) as serving:
        assert_nothing_left_after(serving.wait_until_ready(), serving.process.kill)


@pytest.mark.parametrize("key", ["router.grpc_port", "router.http_port"])
def test_a_port_in_use_is_named_before_the_model_is_opened(key):
    with socket.create_server((LOOPBACK, 0)) as taken:
        port = taken.getsockname()[1]
        result = moesaic("serve", "/absent", "--set=router={grpc_port: 0, http_port: 0}", f"--set={key}={port}")
    assert (result.returncode, result.stderr) == (
        1,
        f"error: cannot listen on {LOOPBACK}:{port} ({key}): Address already in use\n",
    )


def requested_cpus(ray):
    print(file=ray[0].stdin, flush=True)
    return float(ray[0].stdout.readline())


class TestJoinedCluster:
    @pytest.fixture(scope="class")
    @classmethod
    def ray(cls, tmp_path_factory):
        """Someone else's Ray on loopback, with 2 GiB and a made-up GPU: its process, address and environment."""
        env = os.environ | isolate(home := tmp_path_factory.mktemp("home"))
        (home / "sitecustomize.py").touch()  # for its own processes
        code = (
            "import ray, sys, tempfile; folder = tempfile.TemporaryDirectory(dir='/tmp');"
            "ray.init('local', include_dashboard=False, _memory=2 << 30, num_gpus=1,"
            " object_store_memory=80 << 20, _temp_dir=folder.name);"
            "print(ray.get_runtime_context().gcs_address, flush=True);"
            "from ray.autoscaler.sdk import request_resources; request_resources(num_cpus=1);"
            "from moesaic.cluster.runtime.nodes import standing_request as get;"
            "[print(sum(own['CPU'] for own, _ in get()), flush=True) for _ in sys.stdin]; ray.shutdown()"
        )
        with subprocess.Popen(
            [sys.executable, "-c", code],
            env=env | {"PYTHONPATH": str(home)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as head:
            yield head, head.stdout.readline().strip(), env

    def serve(self, ray, folder, **settings):
        return Serving(
            str(folder), "--ray-address", ray[1], settings={"attention.device": "cpu"} | settings, env=ray[2]
        )

    @pytest.mark.slow
    def test_it_is_asked_for_nodes_and_is_left_as_it_was(self, ray, tiny):
        with (
            self.serve(ray, tiny, **{"experts.workers": 1}) as serving,
            Client(serving.wait_until_ready().address) as client,
        ):
            assert len(client.generate("hello", **OPTIONS).token_ids) == 12
            workers = pids(client).values()
            client.scale(attention=9)  # for which it has no memory
            wait_for(lambda: "Ray's autoscaler is asked for more" in serving.output)
            unmet = client.status().scaling.pools["attention"].without_node
            assert requested_cpus(ray) == 1 + (1 + unmet) * os.cpu_count()
        assert (serving.process.returncode, requested_cpus(ray)) == (0, 1)
        wait_for(lambda: not any(map(psutil.pid_exists, workers)))

    @pytest.mark.slow
    def test_a_node_with_another_version_is_refused_by_name(self, ray, tiny):
        (patch := Path(ray[2]["HOME"], "sitecustomize.py")).write_text(
            "import moesaic.protos.version as own; own.__version__ = '0.0.1'"
        )
        try:
            for process in psutil.Process(ray[0].pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if process.name() == "ray::IDLE":  # it has started without that
                        process.kill()
            with self.serve(ray, tiny, **{"experts.workers": 0}) as serving:
                assert serving.process.wait(100) == 1
                assert re.search(r"error: .+ is refused: its node 127\.0\.0\.1 has Moesaic 0\.0\.1", serving.output)
        finally:
            patch.write_text("")

    def test_memory_that_it_can_never_supply_is_named(self, ray, tiny):
        with self.serve(ray, tiny, **{"attention.kv_cache": "3GiB"}) as serving:
            assert serving.process.wait(100) == 1
            assert re.search(r"error: not enough memory: attention-0 needs 3\.4 GiB .* 2\.0 GiB", serving.output)

    @pytest.mark.skipif(ON_GPU, reason="it needs a machine without a GPU")
    @pytest.mark.slow
    def test_ray_assigns_a_gpu_and_a_worker_that_cannot_use_it_says_why(self, ray, tiny):
        with self.serve(ray, tiny, **{"attention.device": "auto"}) as serving:
            assert serving.process.wait(100) == 1
            assert "error: attention-0: the device is cuda, but torch" in serving.output

    @pytest.mark.slow
    def test_an_actors_error_is_one_line_in_the_terminal(self, ray, tiny, tmp_path):
        folder = shutil.copytree(tiny, tmp_path / "model")
        (folder / "tokenizer.json").write_text("{")
        with self.serve(ray, folder, **{"experts.workers": 0}) as serving:
            assert serving.process.wait(100) == 1
            assert serving.output.splitlines()[-1].startswith(
                f"error: the router: cannot load the tokenizer in {folder}"
            )
            assert "Traceback" not in serving.output


@pytest.mark.slow
def test_the_first_schema_on_a_large_vocabulary_makes_no_worker_look_dead(tmp_path):
    words = ["".join(letters) for letters in itertools.product(string.ascii_letters, *[string.ascii_lowercase] * 3)]
    write_tokenizer(write_granite(tmp_path, vocab_size=len(words) + 512), byte_level(words))
    serving = Serving(str(tmp_path), settings={"experts.workers": 0})
    with serving, Client(serving.wait_until_ready().address) as client:
        assert client.generate("a", json_schema={"type": "boolean"}).text in ("true", "false")
        assert "silent" not in serving.output
