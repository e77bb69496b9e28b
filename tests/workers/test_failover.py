"""A tiny model keeps its bits when workers die, links break and experts move."""

import json
import signal
import subprocess
import sys

import pytest

from bench.harness.checked_streams import Streams
from moesaic.cluster.policies.expert_placement import even_loads, place_experts
from moesaic.protos.process.network import Address
from moesaic.router.messages.join_replies import join_replies
from moesaic.workers.attention.execution.runner import ModelRunner
from moesaic.workers.experts.worker import ExpertWorker
from tests.support.clusters import LOOPBACK, bits, place, start_cluster, wait_for
from tests.support.exactness import REQUESTS
from tests.workers.doomed import LINKS, simulate

CPU_LINKS = ["shm", "tcp", pytest.param("gloo", marks=pytest.mark.slow)]
LOADS = even_loads(3, 8)
EVERY_EXPERT = [(layer, expert) for layer in range(3) for expert in range(8)]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind == "shm" else pytest.mark.slow) for kind in LINKS]
)
def test_death_in_mid_payload_changes_nothing(tiny, monkeypatch, kind):
    simulate(kind, monkeypatch.setattr)
    command = [sys.executable, "-m", "tests.workers.doomed", tiny, kind]
    with (
        start_cluster(tiny, {"experts.workers": 1, "exchange.micro_batches": 2}) as cluster,
        subprocess.Popen(
            [*command, cluster.layout.router.secret], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as doomed,
    ):
        expected = list(map(bits, cluster.generate_all(REQUESTS[:4])))
        peers = cluster.expert_addresses | {"doomed": Address(LOOPBACK, int(doomed.stdout.readline()))}
        place(cluster, peers, place_experts(dict.fromkeys(peers, ""), LOADS, current=cluster.layout.placement))
        assert list(map(bits, cluster.generate_all(REQUESTS[:4]))) == expected
        assert doomed.wait(10) == -signal.SIGKILL
        assert not cluster.metric("interruptions_total")


@pytest.mark.parametrize("link", CPU_LINKS)
@pytest.mark.parametrize("settings", [{}, {"experts.dram": "400KiB"}], ids=["resident", "on a budget"])
def test_a_survivor_reads_the_orphans_and_with_none_streams_wait(tiny, cache_home, settings, link):
    with (
        start_cluster(tiny, {"experts.workers": 2, "exchange.link": link} | settings) as cluster,
        Streams(cluster.client, REQUESTS[:3]) as streams,
    ):
        cluster.workers["expert-0"].close()
        wait_for(lambda: list(cluster.workers["attention-0"].measure().links) == ["expert-1"])
        streams.await_turn()
        cluster.workers["expert-1"]._server.close()
        wait_for(lambda: cluster.get("/health")[0] == 503 and cluster.metric("num_requests_waiting") == 3)
        assert not cluster.metric("kv_cache_usage_perc")
        replacement = ExpertWorker(cluster.layout.first("expert").settings, [])
        cluster.callback(replacement.close)
        place(cluster, {"expert-2": replacement.info.address}, cluster.layout.placement)
        streams.await_turn()
    assert not streams.faults


@pytest.mark.parametrize("link", CPU_LINKS)
def test_a_share_grows_into_tiers_and_back_while_it_serves(tiny, cache_home, link):
    settings = {"experts.workers": 2, "exchange.link": link}
    with start_cluster(tiny, settings) as cluster, Streams(cluster.client, REQUESTS[:3]) as streams:
        worker = cluster.workers["expert-0"]
        one_bytes = worker.measure().tiers["dram"].resident_bytes // 12
        for keys, slots, keep_old, held in [
            (EVERY_EXPERT[:8], None, True, 16),
            (EVERY_EXPERT[8:], 17, True, 16),
            (EVERY_EXPERT, 17, False, 24),
            (EVERY_EXPERT[:2], 17, False, 2),
        ]:
            worker.hold(keys, slots and slots * one_bytes, keep_old)
            streams.await_turn()
            status = worker.measure()
            assert (status.experts, "ssd" in status.tiers) == (held, held == 24)
            assert status.tiers["dram"].resident_bytes <= min(held, slots or held) * one_bytes
        assert sum(map(sum, worker.take_load())) > sum(map(sum, worker.take_load()))
    assert not streams.faults


SCHEMA = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 4, "maxItems": 4}


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 3, "frequency_penalty": 1, "repetition_penalty": 1.5, "min_tokens": 30, "prompt_logprobs": 1},
        {"seed": 4, "json_schema": SCHEMA},
    ],
    ids=["penalties", "grammar"],
)
@pytest.mark.parametrize("fatal_step", [2, 12], ids=["in prefill", "in decode"])
def test_a_resumed_request_keeps_its_draws_penalties_and_grammar(tiny, monkeypatch, options, fatal_step):
    steps, run = [], ModelRunner.run

    def crash_once(runner, plan):
        steps.append(runner)
        return run(runner, plan) if len(steps) != fatal_step else 1 // 0

    def answers():
        replies = list(cluster.client.stream(list(range(5, 45)), n=2, max_tokens=60, logprobs=2, **options))
        return [join_replies(reply for reply in replies if reply.index == index) for index in range(2)]

    with start_cluster(
        tiny,
        {
            "attention.workers": 2,
            "attention.max_batch_tokens": 16,
            "attention.prefix_cache": False,
            "speculation.tokens": 1,
        },
    ) as cluster:
        expected = answers()
        monkeypatch.setattr(ModelRunner, "run", crash_once)
        actual = answers()
        assert list(map(bits, actual)) == list(map(bits, expected))
        assert cluster.metric("interruptions_total")
        assert "json_schema" not in options or len(json.loads(actual[0].text)) == 4
