import pytest

from moesaic.protos.admin_pb2 import StatusReply, WorkerStatus
from moesaic.protos.contracts.tenants import Tenant
from tests.support.browser import needs_chromium, open_page

MARKUP = "<img src=x onerror=alert(1)></td><script>alert(2)</script>"
TENANTS = (Tenant("ann", "ann-key-123"), Tenant("ops", "ops-key-123", admin=True))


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
    cluster.router.show(shown)
    with open_page(cluster.url) as page:
        for key, says in [("nobödy", "not one of this cluster's"), ("ann-key-123", "needs an admin key")]:
            page.fill("#key", key)
            page.click("button")
            page.get_by_text(says).wait_for()
            assert not page.is_visible("main")
        page.fill("#key", "ops-key-123")
        page.click("button")
        page.wait_for_selector("main")
        assert all(MARKUP in page.inner_text(part) for part in ("#model", "#trouble", "#workers", "#decisions"))
        assert (page.locator("img").count(), page.locator("script").count(), page.url) == (0, 1, cluster.url + "/")
        page.route("**/page.json", lambda route: route.abort())
        page.get_by_text("The router does not answer").wait_for()
