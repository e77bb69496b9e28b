import re
from pathlib import Path

import pytest

from moesaic.protos.admin_pb2 import DeploymentStatus, GpuStatus, Groups, StatusReply, TierStatus, WorkerStatus
from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import MoesaicError
from moesaic.router.client import Client
from tests.support.clusters import wait_for
from tests.support.raw_calls import send
from tests.support.tokenizers import EOS


def test_counters_and_histograms_follow_the_requests(scripted):
    cluster = scripted(batch_tokens=40)
    cluster.client.generate([5] * 40, max_tokens=3)
    cluster.script.tokens = [9, EOS]
    cluster.client.generate([5] * 40)
    wait_for(lambda: cluster.metric("requests_total", outcome="stop") == 1)
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 5,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 3,
        "request_queue_time_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "batch_fill_count": 5,
        "ready": 1,
    }
    assert {name: cluster.metric(name) for name in expected} == expected
    assert round(cluster.metric("batch_fill_sum") * 40) == 40 + 1 + 1 + 8 + 1
    assert cluster.metric("requests_total", outcome="length") == 1


def test_gauges_show_what_is_open(scripted):
    cluster = scripted(blocks=8, max_running=1)
    cluster.script.hold()
    stream = cluster.client.stream([5] * 20, n=3, max_tokens=10)
    cluster.script.allow(1)
    next(stream)
    [engine] = cluster.engines
    wait_for(lambda: len(engine._origins) + engine._inbox.qsize() >= 3)
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    wait_for(lambda: cluster.metric("num_requests_waiting") == 2 or cluster.script.allow(1))
    assert [cluster.metric(name) for name in names] == [1, 2, 0.25]


def test_each_gpu_worker_has_its_gauges(scripted):
    cluster = scripted()
    gpus = {"a": GpuStatus(memory_used_bytes=3, utilization=0.5), "b": GpuStatus(memory_used_bytes=7), "c": None}
    cluster.router.show(StatusReply(workers=[WorkerStatus(id=name, gpu=gpu) for name, gpu in gpus.items()]))
    assert re.findall(r'moesaic_gpu_(\w+)\{worker="(.)"\} ([1-9].*|0.5)', cluster.get("/metrics")[1]) == [
        ("memory_used_bytes", "a", "3.0"),
        ("memory_used_bytes", "b", "7.0"),
        ("utilization", "a", "0.5"),
    ]


def test_each_tier_has_its_metrics(scripted):
    cluster, tiers = scripted(), {"dram": TierStatus(resident_bytes=5, hits=3), "ssd": TierStatus(stall_s=0.5)}
    cluster.router.show(StatusReply(workers=[WorkerStatus(id="a", tiers=tiers)]))
    assert cluster.metric("tier_resident_bytes", worker="a", tier="dram") == 5
    assert cluster.metric("tier_hits_total", worker="a", tier="dram") == 3
    assert cluster.metric("tier_stall_seconds_total", worker="a", tier="ssd") == 0.5


def test_groups_appear_in_the_metrics_only_if_the_status_has_them(scripted):
    cluster = scripted()
    status = StatusReply(workers=[WorkerStatus(id="a", role="expert", state="ready", busy_s=2)])
    status.scaling.pools["expert"].wanted = 1
    cluster.router.show(status)
    assert "group" not in cluster.get("/metrics")[1]
    status.workers[0].group = 3
    status.groups.members.add(number=3, state="draining")
    status.groups.count.wanted = 1
    cluster.router.show(status)
    assert cluster.metric("expert_busy_seconds_total", worker="a", group="3") == 2
    assert cluster.metric("group_workers", group="3", role="expert", state="ready") == 1
    assert cluster.metric("group_ready", group="3") == 0
    assert cluster.metric("groups", state="draining") == cluster.metric("groups_wanted") == 1


def test_each_refusal_is_counted_under_its_cause(scripted):
    limits = {"ann": {}, "bob": {"requests_per_minute": 1}, "cyd": {"tokens_per_minute": 1}}
    tenants = tuple(Tenant(name, f"{name}-key-123", **limit) for name, limit in limits.items())
    cluster = scripted(context=64, max_requests=4, router={"tenants": tenants})
    ann, bob, cyd, nobody = (
        cluster.enter_context(Client(cluster.address, api_key=f"{name}-key-123")) for name in (*limits, "nobody")
    )

    def refuse(cause, client, prompt=(5,), **options):
        with pytest.raises(MoesaicError):
            client.generate(list(prompt), max_tokens=1, **options)
        wait_for(lambda: cluster.metric("refusals_total", cause=cause) == 1)

    refuse("api_key", nobody)
    refuse("unknown_model", ann, model="typed-by-a-client")
    refuse("context_length", ann, [5] * 100)
    refuse("bad_request", ann, temperature=-1)
    for cause, client in (("requests_per_minute", bob), ("tokens_per_minute", cyd)):
        client.generate([5] * 10, max_tokens=1)
        refuse(cause, client)
    cluster.script.hold()
    stream = ann.stream([5], n=3, max_tokens=10)
    cluster.script.allow(1)
    next(stream)
    refuse("queue_full", ann)
    assert cluster.metric("tenant_refusals_total", tenant="bob", model="", cause="requests_per_minute") == 1
    assert "typed-by-a-client" not in cluster.get("/metrics")[1]


def scrape(cluster, **headers):
    return send(cluster, "/metrics", None, "GET", **headers).getresponse().read().decode()


def test_anyone_may_scrape_but_tenants_are_named_only_to_those_who_may_see_the_page(scripted):
    operator = Tenant("ops", "ops-key-123", admin=True, read_only_keys=("watch-key-123",))
    cluster = scripted(router={"tenants": (Tenant("acme", "acme-key-123"), operator)})
    with Client(cluster.address, api_key="acme-key-123") as client:
        client.generate([5], max_tokens=1)
    wait_for(lambda: cluster.metric("requests_total", outcome="length"))
    keys = ("", "wrong-key-123", "acme-key-123", "watch-key-123", "ops-key-123")
    texts = {key: scrape(cluster, Authorization=f"Bearer {key}") for key in keys}
    assert all("moesaic_ready 1" in text for text in texts.values())
    assert [key for key in keys if "acme" in texts[key]] == ["watch-key-123", "ops-key-123"]


def test_without_an_admin_key_tenants_are_not_named_under_a_strangers_host(scripted):
    cluster = scripted(router={"tenants": (Tenant("acme", "acme-key-123"),)})
    with Client(cluster.address, api_key="acme-key-123") as client:
        client.generate([5], max_tokens=1)
    wait_for(lambda: "acme" in scrape(cluster))
    assert "acme" not in scrape(cluster, Host="stranger.example")


def test_every_metric_is_documented(scripted):
    cluster = scripted()
    cluster.router.show(StatusReply(groups=Groups(), deployments=[DeploymentStatus(groups=Groups())]))
    exported = set(re.findall(r"# TYPE (\w+)", cluster.get("/metrics")[1]))
    documented = re.findall(r"`(moesaic_\w+)", (Path(__file__).parents[3] / "docs" / "monitoring.md").read_text())
    assert {name for name in exported if not name.endswith("_created")} == set(documented)
