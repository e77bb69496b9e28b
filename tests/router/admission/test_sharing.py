"""Keys, limits, priorities, TLS and logs: what it takes for several parties to share a cluster."""

import asyncio
import json
import logging
import ssl
from types import SimpleNamespace

import grpc
import openai
import pytest
import trustme

from moesaic.protos.contracts.settings import TlsSettings
from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import MoesaicError
from moesaic.protos.inference_pb2 import GenerateRequest, Sampling
from moesaic.protos.inference_pb2_grpc import InferenceStub
from moesaic.protos.process.logs import JsonFormatter
from moesaic.protos.process.network import SECRET_KEY, is_loopback
from moesaic.protos.worker_pb2_grpc import AttentionWorkerStub
from moesaic.router.admission.admitter import Admitter
from moesaic.router.admission.auth import Access, Caller
from moesaic.router.client import AsyncClient, AuthenticationError, Client, OverloadedError, PermissionDeniedError
from tests.support.clusters import LOOPBACK, wait_for
from tests.support.scripted import MODEL

ANN, BOB = Tenant("ann", "ann-key-1"), Tenant("bob", "bob-key-2", requests_per_minute=2)
ROOT = Tenant("root", "root-key-3", admin=True)
PROMPT = {"model": MODEL, "prompt": "a private prompt " * 3, "max_tokens": 1}


@pytest.fixture
def shared(scripted):
    cluster = scripted(router={"tenants": (ANN, BOB, ROOT)})
    cluster.as_tenant = lambda key: cluster.enter_context(Client(cluster.address, api_key=key))
    return cluster


@pytest.mark.parametrize("key", [None, "ann-key-", "wrong"])
def test_both_apis_need_a_key_but_health_does_not(shared, key):
    client, web = shared.as_tenant(key), shared.openai(key or "none")
    for call in (
        lambda: client.generate("a"),
        lambda: client.tokenize("a"),
        lambda: client.detokenize([5]),
        client.describe,
        client.stop,
    ):
        with pytest.raises(AuthenticationError):
            call()
    for call in (
        web.models.list,
        lambda: web.completions.create(**PROMPT),
        lambda: web.post(f"{shared.url}/tokenize", cast_to=object),
    ):
        with pytest.raises(openai.AuthenticationError):
            call()
    assert (shared.get("/health")[0], shared.script.prompts, shared.router.poll().orders) == (200, [], {})


def test_admin_needs_an_admin_key(shared):
    with pytest.raises(PermissionDeniedError):
        shared.as_tenant(ANN.key).stop()
    assert "key" not in str(shared.as_tenant(ROOT.key).status())


def test_beyond_loopback_admin_is_closed_without_an_admin_key():
    assert [is_loopback(host) for host in (LOOPBACK, "::1", "0.0.0.0", "::")] == [True, True, False, False]
    for tenants in ((), (ANN,)):
        Access(tenants, on_loopback=True).check_admin(Caller.of(None, None))
        with pytest.raises(PermissionDeniedError, match="beyond loopback"):
            Access(tenants, on_loopback=False).check_admin(Caller.of(None, f"Bearer {ANN.key}"))


@pytest.mark.parametrize("metadata", [[], [(SECRET_KEY, "guess")]])
def test_a_worker_needs_the_clusters_secret(scripted, metadata):
    with grpc.insecure_channel(str(scripted().services[0].address)) as channel, pytest.raises(grpc.RpcError) as error:
        next(AttentionWorkerStub(channel).Run(iter([]), metadata=metadata))
    assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_tenants_share_no_prefix(shared):
    replies = [shared.as_tenant(tenant.key).generate([5] * 40, max_tokens=1) for tenant in (ANN, BOB, ANN)]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, 32]


def test_a_rate_limit_spans_both_apis_and_says_when_to_return(shared):
    client, web = shared.as_tenant(BOB.key), shared.openai(BOB.key)
    client.generate("a", max_tokens=1)
    web.completions.create(**PROMPT)
    with pytest.raises(OverloadedError, match="requests_per_minute") as native:
        client.generate("a")
    with pytest.raises(openai.RateLimitError) as refusal:
        web.completions.create(**PROMPT)
    assert 1 < int(refusal.value.response.headers["retry-after-ms"]) / 1000 <= native.value.retry_after_s <= 30
    assert shared.as_tenant(ANN.key).generate("a", max_tokens=1).token_ids


def test_tokens_may_be_overdrawn_once_and_are_then_paid_back(monkeypatch):
    def admit_at(now_s):
        monkeypatch.setattr("moesaic.router.admission.admitter.time", SimpleNamespace(monotonic=lambda: now_s))
        admitter.admit(tenant, 1)

    tenant = Tenant("t", tokens_per_minute=60)
    admitter = Admitter(10, 1000, [tenant])
    admit_at(0)
    admitter.charge(tenant, "tokens", 100)
    with pytest.raises(OverloadedError) as error:
        admit_at(10)
    assert error.value.retry_after_s == 31
    admit_at(41)


def test_a_burst_does_not_slip_past_the_token_limit(scripted):
    cluster = scripted(router={"tenants": (Tenant("t", ANN.key, tokens_per_minute=60),)})

    async def burst():
        async with AsyncClient(cluster.address, api_key=ANN.key) as client:
            calls = (client.generate([5] * 200, max_tokens=1) for _ in range(20))
            return await asyncio.gather(*calls, return_exceptions=True)

    assert sum(isinstance(result, OverloadedError) for result in asyncio.run(burst())) == 19


def test_one_tenant_cannot_fill_the_queue():
    admitter = Admitter(100, 1000, [ANN, ROOT])
    with admitter.admit(ANN, 74):
        with admitter.admit(ANN, 1):
            with pytest.raises(OverloadedError, match="queue is full"):
                admitter.admit(ANN, 1)
            with admitter.admit(ROOT, 25):
                pass
        admitter.admit(ANN, 1)


def test_a_high_priority_passes_the_queue(scripted):
    cluster = scripted(max_running=1)
    cluster.script.hold()
    web, streams = cluster.openai(), []
    for token, priority in [(5, 0), (6, 3), (7, 0), (8, -1)]:
        streams.append(
            web.completions.create(
                model=MODEL,
                prompt=[token],
                max_tokens=5000 if token == 5 else 1,
                stream=True,
                extra_body={"priority": priority},
            )
        )
        wait_for(
            lambda: (
                cluster.engines[0].load.running + cluster.engines[0].load.waiting == len(streams)
                or cluster.script.allow(1)
            )
        )
    streams[0].close()
    cluster.script.release()
    wait_for(lambda: len(cluster.script.prompts) == 4)
    assert cluster.script.prompts == [[5], [8], [7], [6]]


def test_one_id_runs_from_the_response_to_the_worker_and_nothing_private_is_logged(shared, caplog):
    caplog.set_level(logging.INFO, "moesaic")
    web = shared.openai(ANN.key).completions
    request_ids = [
        web.create(**PROMPT)._request_id,
        web.create(**PROMPT, extra_headers={"x-request-id": "mine-1"})._request_id,
    ]
    with grpc.insecure_channel(shared.address) as channel:
        request = GenerateRequest(prompt=PROMPT["prompt"], sampling=Sampling(max_tokens=1))
        call = InferenceStub(channel).Generate(request, metadata=[("authorization", f"Bearer {ANN.key}")])
        list(call)
        request_ids.append(dict(call.initial_metadata())["x-request-id"])
    wait_for(lambda: sum(record.name.startswith("moesaic") for record in caplog.records) == 6)
    entries = [json.loads(JsonFormatter("test").format(record)) for record in caplog.records]
    assert request_ids[1] == "mine-1"
    for event in ("request ended", "job ended"):
        assert {entry["request_id"] for entry in entries if entry["event"] == event} == set(request_ids)
    assert not [word for word in (ANN.key, "private") if word in json.dumps(entries)]


def test_tls_covers_both_apis(scripted, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
    authority.issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(both := tmp_path / "server.pem")
    cluster = scripted(router={"tls": TlsSettings(both, both)})
    with Client(cluster.address, tls=trusted) as client:
        assert client.generate("a", max_tokens=1).token_ids
    web = cluster.openai(url=cluster.url.replace("http", "https"), verify=ssl.create_default_context(cafile=trusted))
    assert web.completions.create(**PROMPT).choices
    with pytest.raises(MoesaicError):
        cluster.client.generate("a")
    with pytest.raises(openai.APIConnectionError):
        cluster.openai().models.list()
