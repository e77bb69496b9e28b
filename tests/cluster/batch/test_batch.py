import json
import os
import re
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from moesaic.cluster.batch import sender
from moesaic.cluster.batch.results import Results
from moesaic.cluster.batch.runner import run_batch
from moesaic.cluster.batch.sender import Sender
from moesaic.cluster.cli import app
from moesaic.protos.errors import ConfigError, UnavailableError
from tests.support.clusters import wait_for
from tests.support.processes import moesaic
from tests.support.scripted import ScriptedCluster


@pytest.fixture
def cluster(tiny):
    with ScriptedCluster(tiny, max_running=1, max_requests=6) as cluster:
        yield cluster


@pytest.fixture
def run(cluster, tmp_path):
    def run(content, target="out.jsonl"):
        (tmp_path / "in.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        run_batch(tmp_path / "in.jsonl", tmp_path / target, Sender(cluster.url, None, None), 4)
        return results(tmp_path / target)

    return run


def line(custom_id, **body):
    body = {"messages": [{"role": "user", "content": f"猫\u2028{custom_id}"}], "max_tokens": 2} | body
    entry = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(entry, ensure_ascii=False) + "\n"


def invoke(*arguments):
    """Run the command in this process."""
    return CliRunner().invoke(app, list(map(str, arguments)))


def results(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def usages(entries):
    return sorted((entry["custom_id"], entry["response"]["body"]["usage"]["total_tokens"]) for entry in entries)


def test_a_file_means_the_same_however_it_was_saved(run):
    clean = line("1") + line("2", stream=True)
    variants = [
        clean.replace("\n", "\r\n").encode("utf-8-sig"),
        *(clean.encode(encoding) for encoding in ("utf-16", "utf-16-be", "utf-32")),
        "\n \n" + clean.replace("\n", "\n\n").rstrip(),
        clean.replace('"max_tokens": 2', '"max_tokens": "2"').replace('"custom_id": "1"', '"custom_id": 1'),
    ]
    expected = usages(run(clean))
    assert len(expected) == 2
    assert [usages(run(variant, f"{index}.jsonl")) for index, variant in enumerate(variants)] == [expected] * len(
        variants
    )


def test_each_bad_line_gets_an_error_line_once(run):
    text = line("good") + "{oops\n{oops\n7\n" + line("good") + line(None) + line("hot", temperature=-1)
    content = (text + line("url").replace("chat/completions", "embeddings")).encode() + b'{"custom_id": "caf\xe9"}'
    entries = run(content)
    assert sorted(entry["id"] for entry in run(content)) == sorted(entry["id"] for entry in entries)
    messages = sorted(entry["error"]["message"] for entry in entries if entry["error"])
    causes = [
        "2: it is not valid",
        "3: it is not valid",
        "4: it is not a JSON",
        "5: its custom_id is that of line 1",
        "6: it has no",
        "8: its url",
        "9: the text is neither",
    ]
    assert [message[5 : 5 + len(cause)] for message, cause in zip(messages, causes, strict=True)] == causes
    assert {e["custom_id"]: e["response"]["status_code"] for e in entries if e["response"]} == {"good": 200, "hot": 400}


def test_the_exit_status_tells_whether_all_lines_failed_or_with_strict_any(cluster, tmp_path):
    source = tmp_path / "in.jsonl"
    arguments = "batch", source, tmp_path / "out.jsonl", "--address", cluster.address
    source.write_text(line("1", model="other") + line("2", model="other"))
    result = moesaic(*arguments)
    assert result.returncode == 1
    assert re.match(r"error: 2 of 2 lines failed, such as '\d': .* not 'other'", result.stderr.splitlines()[-1])
    source.write_text(line("1") + line("2", model="other"))
    assert [invoke(*arguments, *flags).exit_code for flags in ([], ["--strict"])] == [0, 1]


def test_a_rerun_on_corrected_lines_leaves_one_result_for_each(run, tmp_path):
    (tmp_path / "out.jsonl").symlink_to(real := tmp_path / "real.jsonl")
    first = run(line("good") + line("hot", temperature=-1) + "{oops\n" + line("hot"))
    real.chmod(0o640)
    # The last line is unchanged, and had failed only because another had its custom_id.
    second = run(line("good") + line("cold", temperature=0) + line("mended") + line("hot"))
    assert sorted(str(entry["custom_id"]) for entry in second) == ["cold", "good", "hot", "mended"]
    assert {entry["response"]["status_code"] for entry in second} == {200}
    assert second[0] in first
    assert (results(real), real.stat().st_mode & 0o777) == (second, 0o640)
    assert not list(tmp_path.glob(".*"))


def test_a_file_stays_locked_after_its_failures_are_removed(run, tmp_path):
    [good] = [entry["id"] for entry in run(line("good") + "{oops\n") if entry["response"]]
    with Results(tmp_path / "out.jsonl", {good}), pytest.raises(ConfigError, match="another batch"):
        Results(tmp_path / "out.jsonl", {good})


def test_a_killed_run_resumes_with_nothing_lost_or_doubled(cluster, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(line(str(index)) for index in range(20)))
    concurrency = "8"  # more than the router's queue holds
    arguments = ["batch", source, target, "--address", cluster.address, "--concurrency", concurrency]
    cluster.script.hold()
    cluster.script.allow(10)
    with subprocess.Popen([sys.executable, "-m", "moesaic.cluster", *arguments]) as process:
        wait_for(lambda: target.exists() and target.read_text().count("\n") == 5)
        assert "another batch is writing" in str(invoke(*arguments).exception)
        process.kill()
    target.write_bytes(target.read_bytes()[:-40])
    cluster.script.release()
    result = invoke(*arguments)
    assert result.stdout == f"{target} has 20 results, 4 of them from an earlier run. 0 failed.\n"
    assert "20/20" in result.stderr
    assert sorted(int(custom_id) for custom_id, _ in usages(results(target))) == list(range(20))


def test_ctrl_c_waits_for_no_answer(cluster, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(line("1") + line("2"))
    cluster.script.hold()
    cluster.script.allow(2)
    # A shell's background jobs inherit an ignored SIGINT.
    command = ["env", "--default-signal=INT", sys.executable, "-m", "moesaic.cluster", "batch", source, target]
    with subprocess.Popen([*command, "--address", cluster.address]) as process:
        try:
            wait_for(lambda: target.exists() and target.read_text())
            process.send_signal(signal.SIGINT)
            wait_for(lambda: process.poll() is not None)
        finally:
            cluster.script.release()
    assert len(results(target)) == 1


def test_a_cluster_that_fails_leaves_its_lines_for_the_next_run(run, cluster, monkeypatch):
    monkeypatch.setattr(sender, "_RETRIES", sender._RETRIES.new(backoff_max=0))
    cluster.engines[0].fail("it broke")
    with pytest.raises(UnavailableError, match=r"it broke.*resumes"):
        run(line("1"))
    cluster.add_worker()
    assert len(usages(run(line("1")))) == 1


def test_no_other_file_is_harmed(run, tmp_path):
    run(line("1"))
    (tmp_path / "notes.txt").write_text("my notes")
    os.mkfifo(tmp_path / "pipe")
    for target, cause in [
        ("out.jsonl", "something other"),
        ("notes.txt", "something other"),
        ("in.jsonl", "overwrite"),
        ("pipe", "not a file"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            run(line("2"), target)
    assert (len(results(tmp_path / "out.jsonl")), (tmp_path / "notes.txt").read_text()) == (1, "my notes")
    with pytest.raises(ConfigError, match="not an array"):
        run(f"[{line('1')}]")
