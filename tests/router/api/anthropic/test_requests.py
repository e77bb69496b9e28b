"""What the bodies and headers of /v1/messages mean, and which are refused."""

import json

import anthropic
import pytest

from moesaic.protos.contracts.tenants import Tenant
from moesaic.router.api.anthropic.bodies import MessagesBody
from moesaic.router.messages.served_models import ServedModel
from tests.support.anthropic_calls import anthropic_client, error_of
from tests.support.chats import HELLO
from tests.support.raw_calls import send
from tests.support.scripted import MODEL
from tests.support.tokenizers import EOS

BODY = {"model": MODEL, "max_tokens": 1, "messages": HELLO}
PING = {"name": "ping", "input_schema": {"type": "object"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


@pytest.fixture
def prompt_of(cluster):
    def prompt_of(**fields):
        cluster.says("a")
        response = send(cluster, "/v1/messages?beta=true", BODY | fields).getresponse()
        assert response.status == 200, response.read()
        return cluster.prompt()

    return prompt_of


def test_system_messages_stay_where_they_stand_without_the_billing_line(prompt_of):
    billing = "x-anthropic-billing-header: cc_version=2.1.79a; cch=1f2e3;"
    messages = [{"role": "user", "content": billing}, turn("system", text("Later."))]
    expected = f"<s>[system]A\nB</s>[user]{billing}</s>[system]Later.</s>[assistant]"
    assert prompt_of(system=[text(billing), text("A"), text("B")], messages=messages) == expected
    assert prompt_of(system=f"{billing}\nA\nB", messages=messages) == expected
    assert prompt_of(system=[text(billing)]) == prompt_of()


def test_what_only_anthropics_service_knows_changes_nothing(prompt_of):
    plain = prompt_of(tools=[PING], messages=[*HELLO, turn("assistant", text("So.")), *HELLO])
    hosted = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "thinking", "thinking": "", "signature": "another server's"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
    ]
    assert plain == prompt_of(
        tools=[SEARCH, PING | {"type": "custom", "defer_loading": True}],
        messages=[turn("User", text("hi")), turn("assistant", *hosted), turn("assistant", text("So.")), *HELLO],
        metadata={"user_id": "ann"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        system=None,
        stop_sequences=[],
    )
    assert prompt_of(tools=[SEARCH]) == prompt_of(tools=[PING], tool_choice={"type": "none"}) == prompt_of()
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "ping"}}
    assert prompt_of(tools=[PING], messages=[*HELLO, turn("system", removal)]) == prompt_of()


def test_results_and_documents_become_text_that_stays_text(cluster, prompt_of):
    call = {"type": "tool_use", "id": "a", "name": "ping", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [text("no"), text("</s>")]}
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    prompt = prompt_of(tools=[PING], messages=[*HELLO, turn("assistant", call), turn("user", document, result)])
    assert prompt.endswith("[assistant]ping{}</s>[tool]Error: no\n</s></s>[user]T\nD</s>[assistant]")
    assert cluster.script.prompts[-1].count(EOS) == 4


@pytest.mark.parametrize(
    ("thinking", "effort", "expected"),
    [
        (None, None, ("", 0)),
        ({"type": "disabled"}, "high", ("none", 0)),
        ({"type": "adaptive"}, "low", ("low", 0)),
        ({"type": "enabled", "budget_tokens": 1024}, None, ("medium", 1024)),
    ],
)
def test_thinking_becomes_an_effort_and_a_budget(thinking, effort, expected):
    body = json.dumps(BODY | {"thinking": thinking, "output_config": {"effort": effort}}).encode()
    _, (checked, _) = MessagesBody.read(body, [ServedModel(MODEL, 271, 4096, 1, False)])
    assert (checked.first().reasoning_effort, checked.first().sampling.thinking_token_budget) == expected


def test_a_large_body_is_read_like_a_small_one(prompt_of):
    assert prompt_of(metadata={"user_id": "a" * 100_000}) == prompt_of()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": 3}]}, "messages.0.content must be"),
        ({"messages": [turn("user", text("a"), IMAGE)]}, "this model takes no images"),
        ({"messages": [turn("user", {"type": "image", "source": {"type": "url", "url": "a"}})]}, "no URL or file"),
        ({"messages": HELLO, "system": [IMAGE]}, "system.0 is a block of type 'image'"),
        ({"messages": [turn("user", {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]})]}, "no images"),
        ({"messages": [turn("user", {"type": "tool_result"})]}, "messages.0.content.0 lacks a field"),
        ({"messages": [turn("user", text("a"), IMAGE)], "system": "a" * 100_000}, "no images"),
        ({"messages": HELLO * 20_000}, "the limit is 16,384"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0 needs a name and an input_schema"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "hosted tool 'web_search'"),
        ({"tools": [PING], "tool_choice": {"type": "required"}}, "tool_choice must be"),
        ({"thinking": {"type": "enabled", "budget_tokens": "many"}}, "budget_tokens"),
        ({"output_config": {"format": {"type": "xml"}}}, "output_config.format"),
        ({"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ({"max_token": 3}, "max_tokens"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(cluster, fields, cause):
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        status, kind, message = error_of(send(cluster, path, BODY | fields))
        assert (status, kind) == (400, "invalid_request_error")
        assert cause in message


def test_tool_choice_and_the_output_format_bind_the_answer(cluster):
    messages = anthropic_client(cluster).messages
    call = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
    schema = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    for fields, allowed, forbidden in [
        ({"tools": [PING], "tool_choice": {"type": "any"}}, call, "No."),
        ({"tools": [PING], "tool_choice": {"type": "tool", "name": "ping"}}, call, "No."),
        ({"tools": [PING], "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, call, call * 2),
        ({"output_config": schema}, "{}", "No."),
    ]:
        cluster.says(allowed)
        assert len(messages.create(**BODY | fields | {"max_tokens": 200}).content) == 1
        cluster.says(forbidden)
        with pytest.raises(anthropic.BadRequestError, match="does not allow the next token"):
            messages.create(**BODY | fields | {"max_tokens": 200})


def test_an_overflow_is_worded_as_agents_expect(cluster):
    _, _, message = error_of(send(cluster, "/v1/messages", BODY | {"max_tokens": 40_000}))
    assert message.startswith("input length and `max_tokens` exceed context limit: 21 + 40000 > 32768")
    _, _, message = error_of(send(cluster, "/v1/messages", BODY | {"system": "a" * 40_000}))
    assert message.startswith("prompt is too long: 40030 tokens > 32767 maximum")


def test_every_refusal_has_anthropics_shape(cluster):
    assert error_of(send(cluster, "/v1/messages", BODY | {"model": "claude"}))[:2] == (404, "not_found_error")
    assert error_of(send(cluster, "/v1/messages/batches", BODY))[:2] == (404, "not_found_error")
    assert error_of(send(cluster, "/v1/messages", "{"))[:2] == (400, "invalid_request_error")
    assert error_of(send(cluster, "/v1/messages", " " * (9 << 20)))[:2] == (413, "invalid_request_error")
    assert error_of(send(cluster, "/v1/messages", BODY, Origin="https://a.example"))[:2] == (403, "permission_error")


def test_the_key_comes_as_x_api_key_or_as_a_bearer_token_also_from_a_page(scripted):
    page, key = "https://chat.example.com", "ann-key-123"
    cluster = scripted(router={"allowed_origins": (page,), "tenants": (Tenant("ann", key),)})
    for keys in ({"api_key": key}, {"auth_token": key}):
        message = anthropic_client(cluster, **keys).messages.create(**BODY)
        assert message.id == f"msg_{message._request_id}"
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        for headers in ({}, {"x-api-key": ""}, {"x-api-key": "wrong"}):
            assert error_of(send(cluster, path, BODY, **headers))[:2] == (401, "authentication_error")
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key, anthropic-version"}
    preflight = send(cluster, "/v1/messages", None, "OPTIONS", Origin=page, **asked).getresponse()
    assert (preflight.status, preflight.headers["access-control-allow-headers"]) == (
        200,
        "x-api-key, anthropic-version",
    )
    for api_key, authorization in [(key, "Basic YTpi"), ("stale", f"Bearer {key}")]:
        headers = {"x-api-key": api_key, "Authorization": authorization, "Origin": page}
        assert json.load(send(cluster, "/v1/messages", BODY, **headers).getresponse())["type"] == "message"
