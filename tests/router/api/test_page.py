import json
import time

import pytest

from moesaic.protos.admin_pb2 import StatusReply, WorkerStatus
from moesaic.protos.contracts.settings import DeploymentSettings, Traffic
from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import MoesaicError
from moesaic.router.api.page import history
from moesaic.router.client import Client
from tests.support.browser import needs_chromium, open_page
from tests.support.clusters import wait_for
from tests.support.scripted import MODEL, VOCAB_SIZE

MARKUP = "<img src=x onerror=alert(1)></td><script>alert(2)</script>"
TENANTS = (Tenant("ann", "ann-key-123"), Tenant("ops", "ops-key-123", admin=True, read_only_keys=("watch-key-123",)))


@pytest.fixture
def often(monkeypatch):
    """The routers that start after this add twenty points a second to their history."""
    monkeypatch.setattr("moesaic.router.api.page.INTERVAL_S", 0.05)


def history_after(cluster, cursor=""):
    return json.loads(cluster.get(f"/page.json?{cursor}")[1])["history"]


def sum_of(points, *keys):
    for key in keys:
        points = [point[key] for point in points if key in point]
    return sum(sum(value.values()) if isinstance(value, dict) else value for value in points)


def rows_of(page, table):
    """Each row as a dict from heading to text."""
    rows = page.eval_on_selector_all(f"{table} tr", "rows => rows.map(row => [...row.cells].map(own => own.innerText))")
    return [dict(zip((" ".join(own.split()) for own in rows[0]), row, strict=True)) for row in rows[1:]]


def test_without_an_admin_key_it_is_refused_and_tells_nothing(scripted):
    cluster = scripted(router={"tenants": TENANTS})
    for path in ("/", "/page.json"):
        status, body = cluster.get(path)
        assert (status, "scripted" in body) == (401, False)


def test_beyond_loopback_it_is_closed_unless_there_is_an_admin_key(scripted, monkeypatch):
    monkeypatch.setattr("moesaic.router.server.is_loopback", lambda host: False)
    cluster = scripted()
    assert [cluster.get(path)[0] for path in ("/", "/page.json")] == [403, 403]


@pytest.mark.slow
@needs_chromium
def test_it_asks_for_the_key_and_keeps_text_as_text(scripted):
    cluster = scripted(router={"tenants": TENANTS})
    shown = StatusReply(workers=[WorkerStatus(id=MARKUP, suspect=MARKUP)], model=MARKUP)
    shown.scaling.decisions.add(role="attention", before=1, after=2, reason=MARKUP)
    shown.losses.add(time_s=time.time(), process=MARKUP, reason=MARKUP)
    shown.rollouts.add(deployment=MARKUP, state=MARKUP, detail=MARKUP)
    cluster.router.show(shown)
    with open_page(cluster.url) as page:
        for key, says in [
            ("nobödy", "not one of this cluster's"),
            ("ann-key-123", "needs an admin key or a read-only key"),
        ]:
            page.fill("#key", key)
            page.click("button")
            page.get_by_text(says).wait_for()
            assert not page.is_visible("main")
        page.fill("#key", "watch-key-123")
        page.click("button")
        page.wait_for_selector("main")
        parts = ("#model", "#trouble", "#workers", "#decisions", "#losses", "#rollouts")
        assert [part for part in parts if MARKUP not in page.inner_text(part)] == []
        assert (page.locator("img").count(), page.locator("script").count(), page.url) == (0, 1, cluster.url + "/")
        page.route("**/page.json*", lambda route: route.abort())
        page.get_by_text("The router does not answer").wait_for()


def test_the_history_has_what_happened_before_anyone_looked(often, scripted):
    cluster = scripted()
    for _ in range(3):
        cluster.client.generate([5] * 40, max_tokens=4)
    with pytest.raises(MoesaicError):
        cluster.client.generate([5], temperature=-1)
    wait_for(lambda: sum_of(history_after(cluster)["points"], "outcomes") == 4)
    points = history_after(cluster)["points"]
    expected = {
        ("outcomes", "length"): 3,
        ("refusals", "bad_request"): 1,
        ("counts", "generated_tokens"): 12,
        ("counts", "prefix_hits"): 64,
        ("first_token",): 3,
        ("inter_token",): 9,
        ("deployments", "scripted@1", "per_token"): 3,
        ("deployments", "scripted@1", "tokens", "cached_tokens"): 64,
    }
    assert {keys: sum_of(points, *keys) for keys in expected} == expected


def test_an_open_stream_shows_in_the_history_and_in_its_workers_load(often, scripted):
    cluster = scripted()
    cluster.script.hold()
    stream = cluster.client.stream([5], max_tokens=10)
    cluster.script.allow(2)
    next(stream)
    wait_for(lambda: sum_of(history_after(cluster)["points"], "sequences", "attention-0"))
    assert json.loads(cluster.get("/page.json")[1])["now"]["loads"]["attention-0"]["running"] == 1
    assert cluster.metric("worker_requests_running", worker="attention-0") == 1


def test_an_idle_router_records_only_whether_it_is_ready(often, scripted):
    cluster = scripted()
    cluster.client.generate([5], max_tokens=2)
    wait_for(lambda: sum_of(history_after(cluster)["points"], "outcomes"))
    cluster.wait_until_idle()
    cursor = history_after(cluster)["cursor"]
    wait_for(lambda: len(history_after(cluster, cursor)["points"]) > 1)
    assert history_after(cluster, cursor)["points"][-1].keys() == {"number", "time_s", "span_s", "ready"}


def test_a_cursor_gives_only_newer_points_and_any_other_text_gives_all():
    kept = history.History()
    for _ in range(history.MAX_POINTS + 5):
        kept.add({})
    cursor = json.loads(kept.json_after(""))["cursor"]
    kept.add({})
    newer = json.loads(kept.json_after(cursor))
    assert (newer["continues"], newer["points"]) == (True, [{"number": history.MAX_POINTS + 5}])
    of_another_router = json.loads(history.History().json_after(""))["cursor"]
    for text in ("", of_another_router, cursor + "9", cursor + "9" * 5000, cursor + "x", "-", "\ufffd"):
        whole = json.loads(kept.json_after(text))
        assert (whole["continues"], len(whole["points"])) == (False, history.MAX_POINTS)


def test_large_points_shorten_the_history_and_do_not_grow_it():
    kept = history.History()
    for _ in range(100):
        kept.add({"text": "x" * 200_000})
    assert 0.9 * history.MAX_BYTES < len(kept.json_after("")) < history.MAX_BYTES


@pytest.mark.slow
@needs_chromium
def test_it_shows_each_tenants_usage_and_refusals_whatever_the_tenant_is_called(often, scripted):
    names = (MARKUP, "__proto__", "constructor")
    cluster = scripted(router={"tenants": tuple(Tenant(name, f"key-of-{len(name)}") for name in names)})
    for count, name in enumerate(names, 1):
        with Client(cluster.address, api_key=f"key-of-{len(name)}") as client:
            for _ in range(count):
                client.generate([5] * 10, max_tokens=4)
            with pytest.raises(MoesaicError):
                client.generate([5], temperature=-1)
    wait_for(lambda: sum_of(history_after(cluster)["points"], "outcomes") == 9)
    with open_page(cluster.url) as page:
        page.wait_for_selector("#tenants td")
        columns = ("tenant", "requests", "output tokens", "refusals")
        assert [[row[name] for name in columns] for row in rows_of(page, "#tenants")] == [
            ["constructor", "4", "12", "1 bad request"],
            ["__proto__", "3", "8", "1 bad request"],
            [MARKUP, "2", "4", "1 bad request"],
        ]
        assert "33%\n3 refused" in page.inner_text("#totals")
        assert "bad request" in page.inner_text("#traffic")
        assert not page.locator("img").count()
        assert "NaN" not in page.inner_html("main")


@pytest.mark.slow
@needs_chromium
def test_it_compares_two_deployments_and_remembers_what_is_gone(often, scripted, folder):
    cluster = scripted()
    old, new = f"{MODEL}@1", f"{MODEL}@2"
    cluster.router.add_deployment(DeploymentSettings(MODEL, MODEL, folder, VOCAB_SIZE, 4096, number=2))
    cluster.owners["attention-1"] = new
    cluster.add_worker()
    cluster.router.set_traffic([Traffic(new, MODEL, 0.1), Traffic(old, MODEL, 0.9)])
    shown = StatusReply()
    for number, (name, share, requests) in enumerate([(old, 0.9, 30), (new, 0.1, 20)]):
        shown.deployments.add(id=name, name=MODEL, source=MARKUP, state="serving", share=share)
        shown.workers.add(id=f"attention-{number}", role="attention", state="ready", deployment=name)
        cluster.generate_all([([5], {"model": name, "max_tokens": 2})] * requests)
    cluster.router.show(shown)
    cluster.scripts[1].hold()
    stream = cluster.client.stream([5], model=new, max_tokens=10)
    cluster.scripts[1].allow(2)
    next(stream)
    wait_for(lambda: sum_of(history_after(cluster)["points"], "outcomes") == 50)
    wait_for(lambda: "attention-1" in history_after(cluster)["points"][-1].get("sequences", ()))
    with open_page(cluster.url) as page:
        page.wait_for_selector("#comparison .legend b")
        rows = rows_of(page, "#deployments")
        assert [[row[name] for name in ("deployment", "share", "running", "requests")] for row in rows] == [
            [f"{old}\n{MARKUP}", "90%", "0", "30"],
            [f"{new}\n{MARKUP}", "10%", "1", "20"],
        ]
        assert [["%" in row[f"first token {rank}"] for rank in ("p50", "p99")] for row in rows] == [
            [False, False],
            [True, False],
        ]
        later = StatusReply(deployments=shown.deployments[:1], workers=shown.workers[:1])
        later.losses.add(time_s=time.time(), process="attention-1", reason="it has died")
        cluster.router.show(later)
        page.wait_for_selector("#losses >> text=it has died")
        assert [row["state"].strip() for row in rows_of(page, "#deployments")] == ["serving", "removed"]
        assert [row["state"].strip() for row in rows_of(page, "#workers")] == ["ready", "lost"]
        assert page.get_attribute("#traffic .loss", "d")


@pytest.mark.slow
@needs_chromium
def test_it_shows_groups_and_names_the_deployment_in_trouble(scripted):
    cluster = scripted()
    shown = StatusReply()
    shown.deployments.add(id=f"{MODEL}@1", state="serving", experts_without_holder=3).groups.members.add(state="ready")
    shown.deployments.add(id=f"{MODEL}@2", state="starting", experts_without_holder=8)
    shown.workers.add(id="a", role="attention", state="ready", group=0, deployment=f"{MODEL}@1")
    cluster.router.show(shown)
    with open_page(cluster.url) as page:
        page.wait_for_selector("#groups td")
        assert page.inner_text("#groups").splitlines()[1].split() == [f"{MODEL}@1", "0", "ready", "1", "0"]
        assert f"{MODEL}@1: No worker holds 3 experts" in page.inner_text("#trouble")
        assert f"{MODEL}@2" not in page.inner_text("#trouble")
