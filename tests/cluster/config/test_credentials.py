import pytest

from moesaic.cluster.config.credentials import load_fallback, load_tenants, load_tls
from moesaic.cluster.config.schema import FallbackConfig, TlsConfig
from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import ConfigError

KEYS = """version: 1
tenants:
  a.example: {key: 0123456789, share: "2", tokens_per_minute: 1e5}
  ops:
    key: sk-secret-one
    admin: yes
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_keys_file_means_the_same_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "keys.yaml").write_bytes(KEYS.replace("\n", "\r\n").encode(encoding))
    assert load_tenants(path) == (
        Tenant("a.example", "0123456789", share=2, tokens_per_minute=100_000),
        Tenant("ops", "sk-secret-one", admin=True),
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no tenant"),
        ("sk-secret-one", "'key: value' lines"),
        ("tenants: {a: sk-secret-one}", "out of place"),
        ("tenants: {a: {key:sk-secret-one}}", "an entry of tenant number 1 is misspelt"),
        ("tenants: {sk-secret-one: {admin: true}}", "number 1 has no key"),
        ("tenants: {a: {key: sk-secret-one, shar: 2}}", "of 'a' is misspelt"),
        ("tenants: [sk-secret-one]", "out of place"),
        ("tenants: {a: {key: [sk-secret-one]}}", "8 or more"),
        ("tenants: {sk-secret-one: {key: alice}}", "key of tenant number 1 must be"),
        ("tenants: {sk-secret-one: {key: sk-secret-one, admin: 2}}", "admin of tenant number 1 must be true or false"),
        ("tenants: {a: {key: sk-secret-one, share: sk-secret-two}}", "share of 'a' must be"),
        ("tenants:\n  sk-secret-one: a\n  sk-secret-one: b", "line 3: something here is set twice"),
        ("tenants: {a: {key: *sk-secret-one}}", "line 1: this is not valid YAML"),
        ("tenants: {a: {key: !secret!one }}", "line 1: this is not valid YAML"),
        ("version: sk-secret-one", "the version must be 1"),
        ("tenants: {a: {key: secret}}", "8 or more"),
        ("tenants: {a: {key: sk-secret-one, share: 0}}", "share of 'a' must be a number above 0"),
        ("tenants: {a: {key: sk-secret-one}, b: {key: sk-secret-one}}", "'a' and 'b' have the same key"),
        ("tenants: {a: {keys: [sk-secret-one, secret]}}", "keys of 'a' must be a list such as"),
        ("tenants:\n  a:\n    keys: sk-secret-one,sk-secret-two", "keys of 'a' must be a list such as"),
        ("tenants: {a: {keys: []}}", "number 1 has no key"),
        ("tenants: {a: {keys: [{key: sk-secret-one}]}}", "must be a list such as"),
        ("tenants: {sk-secret-one: {keys: [sk-secret-one], share: 0}}", "share of tenant number 1"),
        ("tenants: {a: {key: sk-secret-one, read_only_keys: [sk-secret-one]}}", "is also one of its other keys"),
        ("tenants: {a: {keys: [sk-secret-one]}, b: {read_only_keys: [sk-secret-one]}}", "have the same key"),
        (KEYS.replace("version: 1", "version: 2"), "needs a later Moesaic"),
    ],
)
def test_a_mistake_is_named_without_the_key(tmp_path_factory, text, cause):
    (path := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause) as error:
        load_tenants(path)
    assert "secret" not in str(error.value)


def test_a_tenant_may_have_several_keys_and_read_only_ones(tmp_path):
    path = tmp_path / "keys.yaml"
    path.write_text("tenants: {a: {key: sk-first, keys: [sk-second, 00000003]}, b: {read_only_keys: sk-fourth}}")
    a, b = load_tenants(path)
    assert (a.keys, a.read_only_keys) == (("sk-first", "sk-second", "00000003"), ())
    assert (b.keys, b.read_only_keys) == ((), ("sk-fourth",))
    assert "sk-" not in repr((a, b))


def test_a_dot_in_a_tenants_name_is_kept_even_before_the_name_of_a_field(tmp_path):
    path = tmp_path / "keys.yaml"
    path.write_text(
        "tenants:\n  a: {key: 10:20:30:40, admin: no}\n  a.admin: {key: 2026-01-31}\ntenants.b.c.key: 1e300000"
    )
    assert load_tenants(path) == (
        Tenant("a", "10:20:30:40"),
        Tenant("a.admin", "2026-01-31"),
        Tenant("b.c", "1e300000"),
    )


def test_tls_files_are_checked(tmp_path):
    (junk := tmp_path / "junk.pem").write_text("junk")
    for files, cause in [
        ((junk, ""), "needs both"),
        ((junk, junk), "not a PEM"),
        ((tmp_path / "x", junk), "No such file"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            load_tls(TlsConfig(certificate=files[0], key=files[1]))


def test_options_for_a_fallback_need_a_fallback():
    with pytest.raises(ConfigError, match=r"router\.fallback needs an address"):
        load_fallback(FallbackConfig(tls=True))
