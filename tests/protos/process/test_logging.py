"""A full disk, a closed pipe and a reader that has paused: none holds up or ends a process that logs."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest

from bench.harness.checked_streams import await_settled, kill
from moesaic.router.client import Client, UnavailableError
from tests.support.clusters import LOOPBACK, wait_for
from tests.support.processes import moesaic

LINES = 5000  # of over 1,000 bytes each, which is more than a pipe and a queue hold
LOGGER = """
import logging, pathlib, resource, sys
from moesaic.protos.process.logs import log_event, start_logging
start_logging("worker", "info", pathlib.Path(sys.argv[1]) if sys.argv[1:] else None)
for command in sys.stdin:
    exec(command)
    print("done", flush=True)
"""
FLOOD = f"[log_event(logging.getLogger('moesaic'), 'step', number=n, pad='x' * 1000) for n in range({LINES})]"


@contextlib.contextmanager
def logger(*file):
    """A process that logs, and a function that has it run one statement."""

    def run(statement):
        print(statement, file=process.stdin, flush=True)
        assert process.stdout.readline() == "done\n"

    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-P", "-c", LOGGER, *file], text=True, **pipes) as process:
        try:
            yield process, run
        finally:
            process.kill()


@pytest.mark.timeout(30)
@pytest.mark.parametrize("place", ["standard error", "log.file"])
def test_a_paused_reader_holds_nothing_up_and_learns_how_many_lines_it_missed(tmp_path, place):
    os.mkfifo(fifo := tmp_path / "log")
    with logger(*[fifo] if place == "log.file" else []) as (process, run):
        run(FLOOD)
        numbers, dropped = [], 0
        with fifo.open() if place == "log.file" else process.stderr as log:
            while len(numbers) + dropped < LINES:
                entry = json.loads(log.readline())
                if entry["event"] == "log lines dropped":
                    dropped += entry["lines"]
                else:
                    numbers.append(entry["number"])
    assert numbers == sorted(set(numbers))
    assert dropped == LINES - len(numbers) > LINES / 2


@pytest.mark.timeout(30)
def test_a_log_file_that_filled_up_goes_on_with_a_count_of_what_it_lost(tmp_path):
    def entries():
        lines = file.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.endswith("}")]  # one was cut off

    with logger(file := tmp_path / "log") as (process, run):
        run("resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, resource.RLIM_INFINITY))")
        run(FLOOD)
        complaint = json.loads(process.stderr.readline())
        assert (complaint["event"], complaint["reason"]) == ("cannot write to log.file", "File too large")
        run("resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)")
        wait_for(lambda: sum(entry.get("lines", 1) for entry in entries()) == LINES)


@pytest.mark.timeout(30)
def test_a_log_file_whose_folder_has_gone_fails_no_start_and_is_taken_up_when_it_is_back(tmp_path):
    with logger(file := tmp_path / "gone" / "log") as (process, run):
        run("log_event(logging.getLogger('moesaic'), 'step')")
        assert json.loads(process.stderr.readline())["reason"] == "No such file or directory"
        file.parent.mkdir()
        wait_for(lambda: file.exists() and '"lines": 1' in file.read_text())


def test_serve_names_a_log_file_that_it_cannot_write_before_the_model_is_opened(tmp_path):
    result = moesaic("serve", "/absent", f"--set=log.file={tmp_path}")
    assert (result.returncode, result.stderr) == (1, f"error: cannot write to log.file {tmp_path}: Is a directory\n")


def is_ready(client):
    with contextlib.suppress(UnavailableError):
        return client.status().ready


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["full disk", "closed pipe", "paused reader"])
def test_the_cluster_heals_and_stops_whatever_becomes_of_its_output(tiny, fault):
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    reader, writer = os.pipe()
    output = os.open("/dev/full", os.O_WRONLY) if fault == "full disk" else os.dup(writer)
    settings = [f"--set=router={{grpc_port: {port}, http_port: 0}}", "--set=experts.workers=0"]
    command = [sys.executable, "-m", "moesaic.cluster", "serve", tiny, *settings]
    with (
        os.fdopen(reader, "rb") as pipe,
        subprocess.Popen(command, stdout=output, stderr=output) as process,
        Client(f"{LOOPBACK}:{port}") as client,
    ):
        try:
            wait_for(lambda: process.poll() is not None or is_ready(client), 200, 0.1)
            assert process.poll() is None
            if fault != "full disk":
                next(line for line in pipe if line.startswith(b"Stop:"))
            if fault == "closed pipe":
                pipe.close()
            elif fault == "paused reader":
                filler = os.open(f"/proc/self/fd/{writer}", os.O_WRONLY | os.O_NONBLOCK)
                with contextlib.suppress(BlockingIOError):
                    while os.write(filler, b"\n"):
                        pass
                os.close(filler)
            lost = kill(client, "attention")
            wait_for(lambda: lost not in [worker.pid for worker in client.status().workers])
            await_settled(client)
            assert len(client.generate("hello", max_tokens=3, ignore_eos=True).token_ids) == 3
            client.stop()
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(output)
            os.close(writer)
