"""New keys, limits, certificates and fallbacks at a router that is serving."""

import ssl
from dataclasses import replace

import openai
import pytest
import trustme

from moesaic.protos.contracts.settings import FallbackSettings, TlsSettings
from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import MoesaicError
from moesaic.router.admission.auth import Access, Caller
from moesaic.router.client import AuthenticationError, Client, OverloadedError, PermissionDeniedError
from tests.support.clusters import LOOPBACK
from tests.support.held_streams import TOKENS, begun_stream, ends_whole
from tests.support.scripted import MODEL

ANN = Tenant("ann", "ann-key-1", other_keys=("ann-key-2",))
BOB = Tenant("bob", "bob-key-1")
ROOT = Tenant("root", "root-key-1", admin=True, read_only_keys=("watch-key-1",))


def reload(cluster, **changes):
    return cluster.router.reload(replace(cluster.router.current_settings(), **changes))


def client_of(cluster, key):
    return cluster.enter_context(Client(cluster.address, api_key=key))


def test_a_revoked_key_is_refused_and_its_streams_end_while_the_others_go_on(scripted):
    cluster = scripted(router={"tenants": (ANN, BOB)})
    cluster.script.hold()
    web = cluster.openai("ann-key-1").completions.create(model=MODEL, prompt="a", max_tokens=TOKENS, stream=True)
    streams = {key: begun_stream(client_of(cluster, key), cluster.script) for key in (*ANN.keys, BOB.key)}

    assert reload(cluster, tenants=(Tenant("ann", "ann-key-2"), BOB)) == ""
    with pytest.raises(AuthenticationError, match="no longer valid"):
        list(streams.pop("ann-key-1"))
    with pytest.raises(openai.APIError, match="no longer valid"):
        list(web)
    with pytest.raises(AuthenticationError):
        client_of(cluster, "ann-key-1").generate("a")
    cluster.script.release()
    assert all(map(ends_whole, streams.values()))


def test_a_forwarded_stream_outlives_its_fallback_setting_but_not_its_key(scripted):
    first, second = scripted(), scripted()
    cluster = scripted(workers=0, router={"tenants": (ANN, BOB), "fallback": FallbackSettings(first.address)})
    first.script.hold()
    streams = {key: begun_stream(client_of(cluster, key), first.script) for key in (ANN.key, BOB.key)}

    reload(cluster, tenants=(BOB,), fallback=FallbackSettings(second.address))
    with pytest.raises(AuthenticationError, match="no longer valid"):
        list(streams[ANN.key])
    assert client_of(cluster, BOB.key).generate("a", max_tokens=1).token_ids
    assert second.script.prompts
    first.script.release()
    assert ends_whole(streams[BOB.key])


def test_what_a_tenant_has_spent_and_holds_survives_a_reload(scripted):
    cluster = scripted(router={"tenants": (replace(ANN, requests_per_minute=0.5), BOB)})
    client_of(cluster, "ann-key-1").generate("a", max_tokens=1)
    cluster.script.hold()
    held = cluster.openai(BOB.key).completions.create(model=MODEL, prompt="a", max_tokens=2, stream=True)

    reload(cluster, tenants=(Tenant("ann", "ann-key-3", requests_per_minute=0.5), BOB), max_requests=1)
    with pytest.raises(OverloadedError, match="requests_per_minute"):
        client_of(cluster, "ann-key-3").generate("a")
    with pytest.raises(OverloadedError, match="max_requests is 1"):
        client_of(cluster, BOB.key).generate("a")
    cluster.script.release()
    assert list(held)
    reload(cluster, tenants=(replace(ANN, requests_per_minute=5),))
    assert client_of(cluster, "ann-key-2").generate("a", max_tokens=1).token_ids


def test_older_settings_never_replace_newer_ones(scripted):
    cluster = scripted(router={"tenants": (ANN,), "version": (2, 1)})
    reload(cluster, tenants=(BOB,), version=(1, 9))
    assert cluster.router.current_settings().tenants == (ANN,)


def test_a_read_only_key_may_look_but_neither_generate_nor_change_anything(scripted):
    cluster = scripted(router={"tenants": (ANN, ROOT)})
    cluster.router.show_config("version: 1\n")
    reader = client_of(cluster, "watch-key-1")
    assert reader.status().ready
    assert reader.config() == "version: 1\n"
    for call in (lambda: reader.generate("a"), lambda: reader.scale(attention=2), reader.reload, reader.stop):
        with pytest.raises(PermissionDeniedError, match="read-only"):
            call()
    with pytest.raises(openai.PermissionDeniedError):
        cluster.openai("watch-key-1").completions.create(model=MODEL, prompt="a")
    with pytest.raises(PermissionDeniedError):
        client_of(cluster, ANN.key).config()
    assert not cluster.router.poll().orders


def test_read_only_keys_alone_open_nothing_to_others():
    access = Access([Tenant("watch", read_only_keys=("watch-key-1",))], on_loopback=False)
    assert access.check_reader(Caller.of(None, "Bearer watch-key-1"))
    for check in (access.tenant, access.check_reader, access.check_admin):
        for header in (None, "Bearer ", "Bearer wrong"):
            with pytest.raises((AuthenticationError, PermissionDeniedError)):
                check(Caller.of(None, header))


def test_both_ports_change_their_certificate_without_ending_a_stream(scripted, tmp_path):
    def issue(name):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(tmp_path / name)
        authority.issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(both)
        return tmp_path / name

    def serves(trusted):
        web = cluster.openai(url=url, verify=ssl.create_default_context(cafile=trusted))
        outcomes = []
        for call in (web.models.list, cluster.enter_context(Client(cluster.address, tls=trusted)).describe):
            try:
                outcomes.append(bool(call()))
            except (openai.APIConnectionError, MoesaicError):
                outcomes.append(False)
        return outcomes

    both = tmp_path / "server.pem"
    old = issue("old.pem")
    cluster = scripted(router={"tls": TlsSettings(both, both)})
    url = cluster.url.replace("http", "https")
    cluster.script.hold()
    stream = begun_stream(cluster.enter_context(Client(cluster.address, tls=old)), cluster.script)

    new = issue("new.pem")
    assert reload(cluster) == ""
    assert (serves(new), serves(old)) == ([True, True], [False, False])
    both.write_text("half written")
    assert "not a PEM certificate" in reload(cluster, ageing_s=3)
    assert serves(new) == [True, True]
    assert cluster.router.current_settings().ageing_s == 3
    cluster.script.release()
    assert ends_whole(stream)
