"""Reloads, the replacement of routers, and the printed config, on the simulated cluster."""

import asyncio
import pickle

import pytest
import yaml

from moesaic.cluster.config.deployments import listed_deployments, model_keys
from moesaic.cluster.config.loader import parse_config
from moesaic.protos.admin_pb2 import AutoscaleRequest, ReloadRequest
from moesaic.protos.contracts.router_report import PortState
from tests.cluster.controller.fake_cluster import API_KEY
from tests.cluster.controller.fake_processes import FakeRouter
from tests.cluster.controller.virtual_time import in_virtual_time

THREE = {"router.replicas": 3, "router.http_port": 0}
NEW_KEY = "sk-the-next-one"


def keys_at(cluster):
    return [own.settings.tenants[0].key for own in cluster.running(FakeRouter)]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("router.http_port: 1", "router.http_port cannot change while the cluster runs"),
        ("peer_timeout_s: 9", "peer_timeout_s cannot change while the cluster runs"),
        ("attention.workers: 9", "use `moesaic deploy`"),
        ("router.model_name: other", "use `moesaic deploy`"),
        ("router.keys_file: ''", "never opens the cluster to everyone"),
        ("router.keys_file: /no/such/file", "No such file"),
        ("router.tls: {certificate: a, key: b}", "not turn it on or off"),
        ("router.fallback.model: other", "the models are only tiny"),
        ("router.max_request: 3", "did you mean"),
    ],
)
@in_virtual_time
async def test_a_refused_reload_changes_nothing_and_says_why(start, settings, cause):
    cluster = await start()
    [router] = cluster.running(FakeRouter)
    before = router.settings, router.config_yaml
    refusal = await cluster.order(ReloadRequest(settings=f"router.ageing_s: 3\n{settings}", routers=True))
    assert refusal.startswith("nothing was reloaded")
    assert cause in refusal
    await cluster.settle()
    assert router.host.is_alive
    assert (router.settings, router.config_yaml) == before


@in_virtual_time
async def test_neither_a_file_without_keys_nor_one_without_the_admin_key_opens_the_cluster(start, tmp_path):
    cluster = await start()
    assert "never opens" in await cluster.order(ReloadRequest(settings="router.ageing_s: 3", from_defaults=True))
    (path := tmp_path / "keys.yaml").write_text(f"tenants: {{only: {{key: {API_KEY}, admin: true}}}}")
    assert await cluster.order(ReloadRequest(settings=f"router.keys_file: {path}")) == ""
    cluster.kill_controller()
    path.write_text(f"tenants: {{only: {{key: {API_KEY}}}}}")
    assert "no admin key left" in await cluster.order(ReloadRequest())


@in_virtual_time
async def test_a_frozen_router_is_named_and_gets_the_keys_even_from_the_next_controller(start, tmp_path):
    cluster = await start(THREE)
    frozen = cluster.running(FakeRouter)[1]
    frozen.host.freeze()
    (path := tmp_path / "keys.yaml").write_text(f"tenants: {{only: {{key: {NEW_KEY}}}}}")
    assert "except router-1, which is silent" in await cluster.order(
        ReloadRequest(settings=f"router.keys_file: {path}")
    )
    assert keys_at(cluster) == [NEW_KEY] * 2

    # Only the router with the old keys is left to tell the next controller anything, and its update is lost.
    for router in cluster.running(FakeRouter):
        router.host.die()
    cluster.kill_controller()
    await asyncio.sleep(0.1)
    frozen.host.epoch += 1
    frozen.host.freeze(False)
    cluster.keys = [NEW_KEY]
    cluster.revoked = {API_KEY}
    await cluster.settle()
    assert frozen.host.is_alive
    assert keys_at(cluster) == [NEW_KEY] * 3
    await cluster.stop()


@pytest.mark.parametrize("after_s", [0.1, 0.4, 0.55, 0.7, 0.9])
@in_virtual_time
async def test_a_router_that_is_starting_has_the_keys_before_the_reload_returns(start, tmp_path, after_s):
    cluster = await start(THREE)
    cluster.running(FakeRouter)[2].host.die()
    await cluster.until(lambda: "router-2#2" in cluster.hosts)
    await asyncio.sleep(after_s - 0.1)
    await cluster.change_key(NEW_KEY, tmp_path / "keys.yaml")
    (tmp_path / "keys.yaml").write_text("broken since")
    cluster.kill_controller()
    await cluster.settle()
    await cluster.stop()


@in_virtual_time
async def test_routers_are_replaced_one_at_a_time_and_may_drain_for_long(start):
    cluster = await start(THREE)
    cluster.stream_s = 100
    old = cluster.running(FakeRouter)
    assert await cluster.order(ReloadRequest(routers=True)) == ""
    assert old[0].status.routers_to_replace == ["router", "router-1", "router-2"]
    while any(own.host.is_alive for own in old):
        routers = cluster.running(FakeRouter)
        assert len(routers) <= 4
        assert sum(own.ports in (PortState.OPEN, PortState.OPENING) for own in routers) >= 3
        assert [own.id for own in cluster.listening[-1].status.routers] == ["router", "router-1", "router-2"]
        await asyncio.sleep(0.1)
    await cluster.settle()
    assert [own.addresses for own in cluster.running(FakeRouter)] == [own.addresses for own in old]
    assert not cluster.status.losses
    await cluster.stop()


@in_virtual_time
async def test_a_router_whose_replacement_cannot_start_goes_on_serving(start):
    cluster = await start()
    [old] = cluster.running(FakeRouter)
    assert await cluster.order(ReloadRequest(routers=True)) == ""
    while not cluster.status.router_replacement_failure:
        for name, host in cluster.alive.items():
            if name.startswith("router") and host is not old.host:
                host.die()
        await asyncio.sleep(0.1)
    await cluster.settle()
    assert cluster.listening == [old]
    assert "has died" in cluster.status.router_replacement_failure
    assert await cluster.order(ReloadRequest()) == ""
    await cluster.settle()
    assert not old.host.is_alive
    assert not cluster.status.routers_to_replace
    await cluster.stop()


@in_virtual_time
async def test_the_printed_config_would_start_what_runs_now_and_has_no_secret(start, tiny):
    cluster = await start({"sampling.temperature": 0.5, "autoscale.enabled": True})
    await cluster.order(AutoscaleRequest(paused=True, attention_max=3))
    await cluster.scale(attention=2)
    await cluster.deploy(tiny, name="tiny", share=0.1, settings="{sampling.temperature: '', attention.max_running: 7}")
    await cluster.deploy(tiny, name="other", settings="attention.kv_cache: 32MiB")
    url = "https://ann:sk-in-a-url@127.0.0.1:1/v1?key=sk-in-a-url"
    assert await cluster.order(ReloadRequest(settings=f"router: {{max_requests: 9, fallback.url: '{url}'}}")) == ""

    [router] = cluster.running(FakeRouter)
    printed = router.config_yaml
    assert "sk-" not in printed
    assert router.settings.secret not in printed
    config = parse_config(printed, "the printed config")
    assert (config.router.max_requests, config.attention.workers, config.autoscale.attention.max) == (9, 2, 3)
    listed = listed_deployments(config)
    assert [(own.router.model_name, share) for own, share in listed] == [("tiny", 0.9), ("tiny", 0.1), ("other", 1)]
    for (own, _), running in zip(listed, pickle.loads(cluster.store["state-1"]).by_traffic, strict=True):
        assert (own.attention.workers, own.experts.workers, own.groups) == tuple(running.sizes.values())
        assert model_keys(own).sampling == running.config.sampling
        assert own.attention.max_running == running.config.attention.max_running
    assert [own.sampling.temperature for own, _ in listed] == [0.5, None, None]

    assert await cluster.order(ReloadRequest(settings=printed, from_defaults=True)) == ""
    assert router.settings.fallback.url == url
    assert yaml.safe_load(router.config_yaml) == yaml.safe_load(printed)
