import itertools
import json
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
import trustme
from typer.testing import CliRunner

from moesaic.cluster.cli import app
from moesaic.cluster.load.bodies import Bodies
from moesaic.cluster.load.report import describe
from moesaic.cluster.load.runner import Run
from moesaic.cluster.load.server import Outcome
from moesaic.cluster.load.summary import summarize
from moesaic.protos.contracts.settings import DeploymentSettings, Traffic
from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import MoesaicError
from tests.support.clusters import wait_for
from tests.support.mock_openai import CUT, DONE, MockServer, Reply, delta, event, json_reply, usage
from tests.support.scripted import VOCAB_SIZE, ScriptedCluster
from tests.support.tokenizers import byte_level, write_tokenizer

HI = delta(content="Hi")
WHOLE = [HI, HI, delta("length"), usage(3, 2), DONE]


def bench(url, *arguments):
    result = CliRunner().invoke(app, ["bench", "--url", url, *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.fixture
def mock():
    with MockServer(WHOLE) as server:
        yield server


@pytest.fixture
def requests_file(tmp_path):
    """A function that writes a batch file, as Windows would, with a request for each set of fields."""

    def write(bodies):
        lines = [
            json.dumps({"custom_id": f"r{number}", "url": "/v1/completions", "body": {"prompt": str(number)} | body})
            for number, body in enumerate(bodies)
        ]
        (tmp_path / "in.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
        return tmp_path / "in.jsonl"

    return write


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_a_cluster_gets_prompts_of_the_asked_length_that_share_only_their_prefix(tmp_path, api):
    folder = write_tokenizer(tmp_path, byte_level())
    with ScriptedCluster(folder, router={"tenants": (Tenant("ann", "ann-key-1"),)}) as cluster:
        lengths = ("--prompt-tokens", 1000, "--prefix-tokens", 500, "--output-tokens", 7, "--api", api, "--seed", 1)
        summary = bench(cluster.url, *lengths, "--requests", 20, "--concurrency", 1, "--api-key", "ann-key-1", "--json")
        with pytest.raises(MoesaicError, match="status 401: this cluster needs an API key"):
            bench(cluster.url)
    figures = summary["all"]
    assert (summary["model"], figures["requests"], figures["failed"], figures["output_tokens"]) == (
        "scripted",
        20,
        0,
        140,
    )
    assert figures["prompt_tokens"] == pytest.approx(20_000, rel=0.05)  # though a word is several tokens here
    assert figures["cached_tokens"] == pytest.approx(19 * 500, rel=0.15)


def test_a_clusters_two_deployments_are_told_apart_though_the_prompts_begin_alike(tmp_path):
    folder = write_tokenizer(tmp_path, byte_level())
    with ScriptedCluster(folder) as cluster:
        for number in (2, 3):
            cluster.router.add_deployment(DeploymentSettings("猫", "猫", folder, VOCAB_SIZE, 4096, number=number))
            cluster.owners[f"attention-{number - 1}"] = f"猫@{number}"
            cluster.add_worker()
        cluster.router.set_traffic([Traffic("猫@2", "猫", 0.5), Traffic("猫@3", "猫", 0.5)])
        lengths = ("--prompt-tokens", 400, "--prefix-tokens", 300, "--output-tokens", 2)
        summary = bench(cluster.url, "--model", "猫", *lengths, "--requests", 30, "--seed", 1, "--json")
    assert {name: figures["failed"] for name, figures in summary["deployments"].items()} == {"猫@2": 0, "猫@3": 0}


def test_a_seed_repeats_the_prompts_and_no_seed_does_not(mock):
    prompts = []
    for seed in (["--seed", 1], ["--seed", 1], [], []):
        bench(mock.url, "--requests", 1, *seed)
        prompts.append(mock.bodies[-1]["messages"][0]["content"])
    assert prompts[0] == prompts[1]
    assert len(set(prompts)) == 3


def test_exactly_the_concurrency_is_kept_open(mock, requests_file):
    together, places = threading.Barrier(3, timeout=30), threading.Semaphore(3)

    def answer(_):
        assert places.acquire(blocking=False)
        together.wait()
        places.release()
        return WHOLE

    mock.answer = answer
    assert bench(mock.url, "--file", requests_file([{}] * 12), "--concurrency", 3, "--json")["all"]["failed"] == 0


def test_an_open_loop_does_not_wait_for_answers(mock, requests_file):
    together = threading.Barrier(120, timeout=30)
    mock.answer = lambda _: [together.wait(), WHOLE][1]
    assert bench(mock.url, "--file", requests_file([{}] * 120), "--rate", 1e4, "--json")["all"]["failed"] == 0


def test_a_late_client_says_so_and_times_from_the_scheduled_arrival(mock, requests_file, monkeypatch):
    write = Bodies.request
    monkeypatch.setattr(Bodies, "request", lambda *arguments: time.sleep(0.1) or write(*arguments))
    summary = bench(mock.url, "--file", requests_file([{}] * 3), "--rate", 1e6, "--json")
    assert not summary["client"]["kept_up"]
    assert "could not keep up (it sent requests" in summary["warnings"][0]
    assert summary["all"]["ttft_ms"]["max"] >= summary["client"]["send_delay_ms"]["max"] > 290


def test_requests_that_the_concurrency_holds_back_are_counted(mock, requests_file):
    summary = bench(mock.url, "--file", requests_file([{}] * 5), "--rate", 1e9, "--concurrency", 1, "--json")
    assert summary["client"]["held_requests"] == 4


def test_a_trace_is_replayed_with_its_lengths_at_its_speed(mock, tmp_path):
    lines = [{"timestamp": hour * 3_600_000, "input_length": 20 + hour, "output_length": 2} for hour in range(4)]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    summary = bench(mock.url, "--trace", tmp_path / "trace", "--speed", 72_000, "--requests", 3, "--json")
    assert sorted(len(body["messages"][0]["content"].split()) for body in mock.bodies[2:]) == [20, 21, 22]
    assert summary["duration_s"] >= 0.099


def test_a_files_requests_are_sent_as_they_are_but_streamed(mock, requests_file):
    path = requests_file([{"model": "own", "stream": False, "seed": 1}, {"top_k": 2}])
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    bench(mock.url, "--file", path, "--concurrency", 1)
    bench(mock.url, "--file", path, "--requests", 1, "--model", "other", "--body", '{"seed": null, "top_p": 0.5}')
    assert mock.bodies == [
        {"prompt": "0", "model": "own", "seed": 1} | streamed,
        {"prompt": "1", "model": "mock", "top_k": 2} | streamed,
        {"prompt": "0", "model": "other", "top_p": 0.5} | streamed,
    ]


def test_errors_are_counted_by_cause_and_show_no_key(mock, requests_file):
    answers = [
        WHOLE,
        json_reply({"error": {"message": "try in 1.5 s"}}, 429),
        json_reply({"error": {"message": "try in 12 s"}}, 429),
        json_reply({"error": "no \x1b[2J the-key"}, 401),
        json_reply({}, 307, Location=f"{mock.url}/elsewhere"),
        json_reply({"choices": []}),
        [HI, CUT],
        [HI, DONE],
        [DONE],
        [HI, delta("abort"), DONE],
        [HI, event({"error": {"message": "lost"}})],
    ]
    mock.answer = lambda body: answers[int(body["prompt"])]
    path = requests_file([{}] * len(answers))
    figures = bench(mock.url, "--file", path, "--concurrency", 1, "--api-key", "the-key", "--json")["all"]
    assert figures["errors"] == {
        "status 429: try in 1.5 s": 2,
        "status 401: no  [2J [key]": 1,
        "status 307: it gives no reason": 1,
        "the server does not stream its answer": 1,
        "the server broke the connection": 1,
        "the server ended the stream before the answer was whole": 2,
        "the server ended the answer early, for the reason 'abort'": 1,
        "the server ended the stream with an error: lost": 1,
    }
    assert (figures["output_tokens"], len(mock.bodies)) == (2, len(answers))


def test_a_run_in_which_all_requests_fail_is_an_error(mock, requests_file, tmp_path):
    mock.answer = lambda _: mock.closing.wait() and []
    with pytest.raises(MoesaicError, match="every request failed: timed out"):
        bench(mock.url, "--file", requests_file([{}]), "--timeout-s", 0.05, "--plot", tmp_path / "plot.png")


def test_a_server_with_neither_ignore_eos_nor_counts_is_measured_with_warnings(mock):
    mock.answer = lambda body: json_reply({}, 400) if "ignore_eos" in body else [HI, HI, delta("stop"), DONE]
    summary = bench(mock.url, "--requests", 2, "--json")
    assert (summary["all"]["output_tokens"], summary["all"]["prompt_tokens"]) == (4, None)
    assert all(words in " ".join(summary["warnings"]) for words in ("no token counts", "shorter than asked"))


@pytest.mark.parametrize("mark", ["header", "fingerprint"])
def test_each_deployment_has_its_own_figures_and_curves(mock, requests_file, tmp_path, mark):
    def answer(body):
        name = "b@$2$" if int(body["prompt"]) < 3 else "a@1"
        if mark == "fingerprint":
            return [event({"system_fingerprint": name}), *WHOLE]
        return Reply(WHOLE, 200, {"Content-Type": "text/event-stream", "X-Moesaic-Deployment": name})

    mock.answer = answer
    path = requests_file([{}] * 10)
    deployments = bench(mock.url, "--file", path, "--json")["deployments"]
    assert {name: figures["output_tokens"] for name, figures in deployments.items()} == {"a@1": 14, "b@$2$": 6}
    text = bench(mock.url, "--file", path, "--plot", tmp_path / "plot.svg")
    assert all(title in text for title in ("All: 10 requests", "Deployment a@1: 7", "Deployment b@$2$: 3"))
    assert "b@$2$" in (tmp_path / "plot.svg").read_text()


def test_the_figures_follow_their_definitions():
    outcomes = [
        Outcome(0, first_s=0.1, last_s=1.1, counted_tokens=11, answers=1),
        Outcome(1, first_s=1.3, last_s=1.3, counted_tokens=1, answers=1),  # it has no time per token
        Outcome(2, first_s=2.2, last_s=5.2, counted_tokens=22, answers=2),  # too slow for each token
        Outcome(3, first_s=4.0, last_s=5.0, counted_tokens=6, answers=1),  # too late
        Outcome(4, first_s=4.1, last_s=4.2, pieces=50, error="cut"),
    ]
    summary = summarize(Run(end_s=10, outcomes=outcomes), {"ttft_ms": 500, "tpot_ms": 250})
    figures = summary["all"]
    assert (figures["requests_per_s"], figures["output_tokens_per_s"]) == (0.4, 4)
    assert figures["within_targets"] == {"share": 0.4, "requests_per_s": 0.2, "output_tokens_per_s": 1.2}
    assert [figures[name]["p50"] for name in ("ttft_ms", "tpot_ms", "e2e_ms")] == [250, 200, 1550]
    assert (summary["deployments"], summary["warnings"]) == ({}, [])


def test_one_request_is_reported_in_the_singular():
    run = Run(end_s=1, outcomes=[Outcome(0, first_s=0.1, last_s=0.2, counted_tokens=2, answers=1)])
    assert "All: 1 request, 0 failed" in describe(summarize(run, {"ttft_ms": 500}))


def test_tls_trusts_only_the_given_authority(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with MockServer(WHOLE, authority) as server:
        assert "0 failed" in bench(f"{server.url}/chat/completions", "--requests", 1, "--tls-ca", tmp_path / "ca.pem")
        with pytest.raises(MoesaicError, match="not trusted: give its CA with --tls-ca"):
            bench(server.url)


def test_a_server_that_is_down_is_one_clear_error():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(MoesaicError, match=r"cannot list the models at .*: cannot connect: Connection refused"):
            bench(f"http://127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--prompt-tokens", "9-3"], "--prompt-tokens must be a number"),
        (["--prefix-tokens", 200], "cannot be above --prompt-tokens"),
        (["--trace", "t", "--rate", 1], "--rate cannot be used with --trace"),
        (["--file", "f", "--output-tokens", 1], "--output-tokens cannot be used with --file"),
        (["--speed", 2], "without --trace"),
        (["--file", "absent"], "cannot read"),
        (["--file", __file__], "line 1: it is not valid JSON"),
        (["--body", "[]"], "not a JSON object"),
        (["--plot", "absent/plot.png"], "cannot write"),
        (["--plot", "plot.txt"], "must end in"),
        (["--api-key", "a\nb"], "must be ASCII"),
        (["--tls-ca", __file__], "begins with https"),
        (["--url", "nowhere"], "--url must be like"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(mock, arguments, cause):
    with pytest.raises(MoesaicError, match=cause):
        bench(mock.url, *arguments)
    assert not mock.received


def test_ctrl_c_reports_what_has_finished_and_no_torch_is_needed(mock, requests_file):
    numbers = itertools.count()
    mock.answer = lambda _: WHOLE if next(numbers) < 3 else mock.closing.wait() and []
    code = "import sys; sys.modules.update(torch=None, ray=None, transformers=None); import moesaic.cluster.cli as c"
    arguments = ["bench", "--url", mock.url, "--file", requests_file([{}] * 9), "--concurrency", "1", "--json"]
    with subprocess.Popen(
        [sys.executable, "-c", f"{code}; c.main()", *arguments],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_for(lambda: len(mock.bodies) == 4 or process.poll() is not None)
        process.send_signal(signal.SIGINT)
        summary = json.load(process.stdout)
    assert (process.returncode, summary["interrupted"], summary["all"]["requests"]) == (130, True, 3)
