"""The procedure in docs/upgrading.md, from the real release 0.1.0, behind a real HAProxy. It needs today's release."""

import contextlib
import csv
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import venv
from collections import Counter
from pathlib import Path

import grpc
import pytest

from bench.serving import Serving
from moesaic.protos.inference_pb2 import GenerateRequest, Sampling
from moesaic.protos.inference_pb2_grpc import InferenceStub
from moesaic.protos.process.network import CHANNEL_OPTIONS
from tests.compatibility.stored import ADMIN_KEY, STORED
from tests.support.clusters import wait_for
from tests.support.redis_server import free_port, is_listening

ROOT = Path(__file__).parents[2]
OLD_COMMIT = "5466385"
TOKENS = 16
PAUSE_S = 0.2  # between a client's requests, which leaves some time for the new cluster to start
AUTHORIZATION = f"Bearer {ADMIN_KEY}"
TO_NEW = "set weight grpc/new 100; set weight http/new 100; set weight grpc/old 0; set weight http/old 0"
TO_OLD = "set weight grpc/old 100; set weight http/old 100; set weight grpc/new 0; set weight http/new 0"


def install_old_release(folder):
    """Returns its command. It has an environment of its own, which borrows this one's other packages."""
    if not shutil.which("git"):
        pytest.skip("it needs git")
    archive = subprocess.run(["git", "archive", OLD_COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone does not have commit {OLD_COMMIT}")
    (source := folder / "source").mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    venv.create(folder / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
    (packages / "borrowed.pth").write_text(f"{source / '.src'}\n{Path(grpc.__file__).parents[1]}\n")
    return [str(folder / "venv" / "bin" / "python"), "-P", "-m", "moesaic.cluster"]


def run(command, *arguments):
    env = os.environ | {"MOESAIC_API_KEY": ADMIN_KEY}
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=200, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class HaProxy(contextlib.ExitStack):
    """The shipped file, with the addresses filled in. `ports` has those for gRPC and HTTP of each cluster."""

    def __init__(self, ports):
        super().__init__()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))  # a socket's path is short
        self._socket = str(folder / "socket")
        self.ports = free_port(), free_port()
        text = (ROOT / "deploy" / "haproxy.cfg").read_text().replace("/run/moesaic-haproxy.sock", self._socket)
        for host, (grpc_port, http_port) in {"1": self.ports, "10": ports["old"], "20": ports["new"]}.items():
            text = text.replace(f"192.0.2.{host}:50051", f"127.0.0.1:{grpc_port}")
            text = text.replace(f"192.0.2.{host}:8000", f"127.0.0.1:{http_port}")
        for name in ("old", "new"):
            text = text.replace("check port 8000", f"check port {ports[name][1]}", 1)
        assert "192.0.2." not in text
        (folder / "haproxy.cfg").write_text(text)
        self.callback(self.enter_context(subprocess.Popen(["haproxy", "-f", folder / "haproxy.cfg"])).kill)

    def tell(self, command):
        assert f'echo "{command}"' in (ROOT / "docs" / "upgrading.md").read_text()
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self._socket)
            connection.sendall(f"{command}\n".encode())
            return connection.makefile().read().strip()

    def column(self, name, server):
        """For that server in both of the proxies."""
        return [row[name] for row in csv.DictReader(self.tell("show stat").splitlines()) if row["svname"] == server]

    def await_up(self, server):
        wait_for(lambda: is_listening("127.0.0.1", self.ports[1]))
        wait_for(lambda: self.column("check_status", server) == ["L7OK"] * 2, interval_s=0.1)
        wait_for(lambda: self.column("status", server) == ["UP"] * 2, interval_s=0.1)


@contextlib.contextmanager
def grpc_client(ports):
    """The generated stub never repeats a request, so it hides no failure."""
    request = GenerateRequest(prompt="hello", sampling=Sampling(max_tokens=TOKENS, temperature=0, ignore_eos=True))
    with grpc.insecure_channel(f"127.0.0.1:{ports[0]}", [*CHANNEL_OPTIONS, ("grpc.enable_retries", 0)]) as channel:

        def ask():
            replies = list(InferenceStub(channel).Generate(request, 100, [("authorization", AUTHORIZATION)]))
            assert sum(len(reply.token_ids) for reply in replies) == TOKENS
            return "".join(reply.text for reply in replies)

        yield ask


@contextlib.contextmanager
def http_client(ports):
    """It keeps its connection open, and never repeats a request either."""
    body = {"model": "house", "prompt": "hello", "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    headers = {"Authorization": AUTHORIZATION, "Content-Type": "application/json"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", ports[1], timeout=100)) as connection:

        def ask():
            connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}), headers)
            response = connection.getresponse()
            lines = response.read().decode().split("\n")
            assert response.status == 200, lines
            *events, last = (line.removeprefix("data: ") for line in lines if line.startswith("data: "))
            choices = [choice for event in events for choice in json.loads(event)["choices"]]
            assert (choices[-1]["finish_reason"], last) == ("length", "[DONE]")
            return "".join(choice["text"] for choice in choices)

        yield ask


class Load(contextlib.ExitStack):
    """A gRPC and an HTTP client that keep asking. They move to other `ports` between two requests."""

    def __init__(self, ports):
        super().__init__()
        self.ports, self.faults, self.texts = ports, [], set()
        self._ends, self._is_over = Counter(), threading.Event()
        for client in (grpc_client, http_client):
            (thread := threading.Thread(target=self._repeat, args=(client,))).start()
            self.callback(thread.join)
        self.callback(self._is_over.set)

    def await_turns(self):
        """Until each client has begun and ended a request."""
        before = self._ends.copy()
        wait_for(lambda: all(self._ends[own] >= before[own] + 2 for own in (grpc_client, http_client)), 100)
        assert not self.faults

    def _repeat(self, client):
        while not self._is_over.is_set():
            with client(ports := self.ports) as ask:
                while ports == self.ports and not self._is_over.wait(PAUSE_S):
                    try:
                        self.texts.add(ask())
                    except Exception as error:
                        self.faults.append(error)
                    self._ends[client] += 1


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(not shutil.which("haproxy"), reason="it needs haproxy")
def test_traffic_moves_from_0_1_0_to_this_release_and_back_and_no_request_fails(tiny, tmp_path):
    commands = {"old": install_old_release(tmp_path / "old"), "new": [sys.executable, "-P", "-m", "moesaic.cluster"]}
    assert run(commands["old"], "--version") == "moesaic 0.1.0\n"
    config = {"version": 1, "model": str(tiny), "attention": {"kv_cache": "64MiB"}, "experts": {"workers": 1}}
    config["router"] = {"model_name": "house", "keys_file": str(STORED / "keys.yaml")}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    ports = {name: (free_port(), free_port()) for name in commands}

    def start(name):
        settings = dict(zip(("router.grpc_port", "router.http_port"), ports[name], strict=True))
        settings["speculation.method"] = None  # which the old release does not know
        return Serving("--config", str(tmp_path / "config.yaml"), settings=settings, command=commands[name])

    def operate(name, *arguments):
        return run(commands[name], *arguments, "--address", f"127.0.0.1:{ports[name][0]}")

    def move(order, source, target):
        assert not proxy.tell(order)
        direct.ports = ports[target]
        balanced.await_turns()
        direct.await_turns()
        wait_for(lambda: "0 requests running, 0 waiting" in operate(source, "status"), 100)
        before = proxy.column("stot", source)
        balanced.await_turns()
        assert proxy.column("stot", source) == before

    with start("old") as old, contextlib.ExitStack() as stack:
        old.wait_until_ready(200)
        proxy = stack.enter_context(HaProxy(ports))
        proxy.await_up("old")
        with Load(proxy.ports) as balanced, Load(ports["old"]) as direct:
            balanced.await_turns()
            stack.enter_context(start("new")).wait_until_ready(200)
            operate("new", "generate", "Why is the sky blue?", "--max-tokens", "4")
            proxy.await_up("new")
            assert proxy.column("stot", "new") == ["0", "0"]

            move(TO_NEW, "old", "new")
            move(TO_OLD, "new", "old")
            move(TO_NEW, "old", "new")

            assert "Stopped." in operate("old", "stop")
            assert old.process.wait(60) == 0
            balanced.await_turns()
            direct.await_turns()
        assert not balanced.faults + direct.faults
        assert len(balanced.texts | direct.texts) == 1

        through_proxy = [*commands["new"], "stop", "--api-key", ADMIN_KEY, "--address", f"127.0.0.1:{proxy.ports[0]}"]
        assert subprocess.run(through_proxy, capture_output=True).returncode
        operate("new", "generate", "Still there?", "--max-tokens", "4")
