"""The series by deployment and by tenant, fed by hand."""

import random
import statistics

import pytest
from prometheus_client import generate_latest

from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.inference_pb2 import Usage
from moesaic.protos.worker_pb2 import Load
from moesaic.router.monitoring import usage_book
from moesaic.router.monitoring.durations import Durations
from moesaic.router.monitoring.ended_request import EndedRequest
from moesaic.router.monitoring.metrics import Metrics
from moesaic.router.monitoring.usage_book import UsageBook

OLD = {"model": "a@b", "deployment": "a@b@1"}
NEW = {"model": "a@b", "deployment": "a@b@2"}


def ended(**changes):
    """Its first token takes 0.18 s, and each of the other ten 0.018 s."""
    usual = {
        "traceparent": "",
        "request_id": "",
        "tenant": "ann",
        "outcome": "stop",
        "arrived_s": 10,
        "model": "a@b",
        "deployment": "a@b@1",
        "usage": Usage(prompt_tokens=40, cached_tokens=32, completion_tokens=11),
        "is_forwarded": False,
        "phase_starts_s": (10, 10.1, 10.18),
        "generated_s": 10.36,
    }
    return EndedRequest(**usual | changes)


@pytest.fixture
def metrics():
    return Metrics(Load, lambda: True)


def value(metrics, name, **labels):
    registry = metrics.tenant_registry if "tenant" in labels else metrics.registry
    return registry.get_sample_value(f"moesaic_{name}", labels)


def test_each_deployment_has_its_own_usage(metrics):
    for request in (
        ended(),
        ended(),
        ended(deployment="a@b@2", outcome="unavailable", phase_starts_s=(10, None, None)),
    ):
        metrics.observe_ended(request)
    old = metrics.usage_of("a@b@1")
    assert (old.requests, old.errors, old.prompt_tokens, old.cached_tokens, old.completion_tokens) == (2, 0, 80, 64, 22)
    assert 0.15 < old.time_to_first_token.p50_s < old.time_to_first_token.p99_s < 0.2
    assert 0.015 < old.time_per_token.p50_s < 0.02
    new = metrics.usage_of("a@b@2")
    assert (new.requests, new.errors, new.prompt_tokens, new.HasField("time_to_first_token")) == (1, 1, 0, False)
    assert value(metrics, "deployment_requests_total", **NEW, outcome="unavailable") == 1
    assert value(metrics, "deployment_requests_total", **OLD, outcome="unavailable") == 0
    assert value(metrics, "deployment_generation_tokens_total", **OLD) == 22
    buckets = [value(metrics, "deployment_time_per_token_seconds_bucket", **OLD, le=le) for le in ("0.015", "0.02")]
    assert buckets == [0, 2]
    assert value(metrics, "tenant_cached_tokens_total", tenant="ann", model="a@b") == 64


def test_answers_that_run_side_by_side_do_not_shorten_the_time_per_token(metrics):
    metrics.observe_ended(ended(answers=3, usage=Usage(completion_tokens=33)))
    assert value(metrics, "deployment_time_per_token_seconds_sum", **OLD) == pytest.approx(0.018)


def test_what_another_server_or_an_error_says_is_never_a_label(metrics):
    metrics.observe_ended(ended(model="stranger", deployment=None, is_forwarded=True, phase_starts_s=()))
    metrics.observe_ended(ended(outcome="overloaded", cause="stranger", deployment=None, phase_starts_s=()))
    assert b"stranger" not in generate_latest(metrics.registry) + generate_latest(metrics.tenant_registry)
    assert value(metrics, "tenant_generation_tokens_total", tenant="ann", model="") == 11
    assert value(metrics, "tenant_refusals_total", tenant="ann", model="", cause="other_limit") == 1


def test_percentiles_are_near_the_exact_ones():
    generator = random.Random(0)
    values = [generator.lognormvariate(-2, 1) for _ in range(5000)]
    durations = Durations()
    for duration_s in values:
        durations.add(duration_s)
    exact = statistics.quantiles(values, n=100)
    assert [durations.quantile_s(0.5), durations.quantile_s(0.99)] == pytest.approx([exact[49], exact[98]], rel=0.05)


def test_a_removed_deployment_stays_for_a_last_scrape_and_a_late_request_does_not_bring_it_back():
    now_s = 0
    book = UsageBook(lambda: now_s)
    book.add(ended())
    book.add(ended(deployment="a@b@2"))
    book.forget("a@b@1")
    now_s = usage_book.KEEP_REMOVED_S - 100
    book.sweep()
    assert list(book.deployments) == ["a@b@1", "a@b@2"]
    now_s += 200
    book.add(ended())
    now_s += 200
    book.sweep()
    assert list(book.deployments) == ["a@b@2"]


def test_a_year_of_deploys_and_of_new_tenants_leaves_a_days_worth():
    now_s = 0
    book = UsageBook(lambda: now_s)
    for hour in range(365 * 24):
        now_s = hour * 3600
        book.add(ended(deployment=f"model-{hour}@{hour}", tenant=f"tenant-{hour}"))
        book.forget(f"model-{hour}@{hour}")
        book.take_recent()
    assert max(len(part) for part in vars(book).values() if isinstance(part, dict)) == 25


def test_tenants_beyond_the_limit_are_counted_together():
    book = UsageBook()
    for number in range(usage_book.MAX_TENANT_TALLIES + 10):
        book.add(ended(tenant=str(number)))
    assert book.tenants["(others)", ""].outcomes == {"stop": 10}
    recent = book.take_recent().tenants
    assert (len(recent), sum(own.outcomes["stop"] for own in recent.values())) == (33, 266)


def test_the_old_pool_gauges_count_the_default_deployment_and_the_new_ones_each(metrics):
    status = StatusReply()
    status.scaling.pools["attention"].wanted = 1
    status.groups.members.add(number=0, state="ready")
    for number, share in ((1, 0.9), (2, 0.1)):
        deployment = status.deployments.add(id=f"a@b@{number}", name="a@b", share=share, state="serving")
        deployment.scaling.pools["attention"].wanted = number
        for index in range(number):
            status.workers.add(id=f"{number}-{index}", role="attention", state="ready", deployment=deployment.id)
    metrics.measured.status = status
    ready = {"role": "attention", "state": "ready"}
    assert value(metrics, "workers", **ready) == value(metrics, "group_workers", group="0", **ready) == 1
    assert [value(metrics, "deployment_workers", **labels, **ready) for labels in (OLD, NEW)] == [1, 2]
    assert value(metrics, "deployment_pool_wanted", **NEW, role="attention") == 2
    assert value(metrics, "deployment_share", **NEW) == 0.1
    assert value(metrics, "deployment_state", **NEW, state="serving") == 1


def test_experts_that_a_new_deployment_is_still_loading_are_no_cause_for_alarm(metrics):
    for labels, state in ((OLD, "serving"), (NEW, "starting")):
        metrics.measured.status.deployments.add(
            id=labels["deployment"], name="a@b", state=state, experts_without_holder=8
        )
    assert [value(metrics, "deployment_experts_without_holder", **labels) for labels in (OLD, NEW)] == [8, 0]
