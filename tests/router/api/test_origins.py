"""Which web pages may call the router."""

import pytest

from moesaic.protos.contracts.tenants import Tenant
from tests.support.raw_calls import refusal, send

CHAT = "https://chat.example.com"
PROMPT = {"prompt": "a", "max_tokens": 1}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-stainless-os"}


def response(cluster, path="/v1/completions", body=PROMPT, method="POST", **headers):
    return send(cluster, path, body, method, **headers).getresponse()


@pytest.mark.parametrize("allowed", [(), (CHAT,)])
def test_a_foreign_page_is_refused_before_anything_runs(scripted, allowed):
    cluster = scripted(router={"allowed_origins": allowed})
    for headers in [
        {"Origin": "https://evil.example", "Content-Type": "text/plain"},
        {"Origin": "null"},
        {"Origin": f"{CHAT}.evil.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://rebound.example:8000", "Host": "rebound.example:8000"},
    ]:
        assert response(cluster, **headers).status == 403
    status, message = refusal(
        send(cluster, "/v1/completions", None, "OPTIONS", Origin="https://a.example", **PREFLIGHT)
    )
    assert (status, "router.allowed_origins" in message) == (403, True)
    assert not cluster.script.prompts


def test_programs_proxies_and_the_routers_own_page_need_no_listing(scripted):
    cluster = scripted()
    assert response(cluster, Host="llm.example.com").status == 200
    assert response(cluster, "/health", None, "GET", Host="llm.example.com").status == 200
    assert response(cluster, Origin=cluster.url).status == 200


@pytest.mark.parametrize("allowed", [CHAT, "*"])
def test_a_listed_page_gets_its_preflight_and_can_read_replies_and_refusals(scripted, allowed):
    cluster = scripted(router={"allowed_origins": (allowed,), "tenants": (Tenant("ann", "ann-key-123"),)})
    preflight = response(cluster, body=None, method="OPTIONS", Origin=CHAT, **PREFLIGHT)
    assert (preflight.status, preflight.headers["access-control-allow-origin"]) == (200, allowed)
    assert preflight.headers["access-control-allow-headers"] == PREFLIGHT["Access-Control-Request-Headers"]
    for key, stream, status in [("ann-key-123", False, 200), ("ann-key-123", True, 200), ("wrong", False, 401)]:
        reply = response(cluster, body=PROMPT | {"stream": stream}, Origin=CHAT, Authorization=f"Bearer {key}")
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (status, allowed)
        assert "x-request-id" in reply.headers["access-control-expose-headers"]


def test_a_listed_page_may_delete_a_stored_response(scripted):
    cluster = scripted(router={"allowed_origins": (CHAT,)})
    asked = PREFLIGHT | {"Access-Control-Request-Method": "DELETE"}
    assert response(cluster, "/v1/responses/resp_1", None, "OPTIONS", Origin=CHAT, **asked).status == 200


@pytest.mark.parametrize("tenants", [(), (Tenant("ann", "ann-key-123"),)])
def test_the_keyless_page_is_not_served_under_a_strangers_name(scripted, tenants):
    cluster = scripted(router={"allowed_origins": (CHAT,), "tenants": tenants})
    hosts = dict.fromkeys(["rebound.example:8000", "localhost.evil.example", "127.0.0.1.evil.example"], 403)
    hosts |= dict.fromkeys(["localhost:9000", "127.0.0.1", "[::1]:8000", "chat.example.com"], 200)
    for path in ("/", "/page.json"):
        assert {host: response(cluster, path, None, "GET", Host=host).status for host in hosts} == hosts


def test_with_an_admin_key_the_page_is_served_under_any_name(scripted):
    cluster = scripted(router={"tenants": (Tenant("ops", "ops-key-123", admin=True),)})
    headers = {"Host": "llm.example.com", "Authorization": "Bearer ops-key-123"}
    assert response(cluster, "/page.json", None, "GET", **headers).status == 200
