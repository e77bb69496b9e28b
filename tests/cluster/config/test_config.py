import datetime
import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from moesaic.cluster.config.loader import config_keys, load_config
from moesaic.cluster.config.schema import Config, Count
from moesaic.cluster.config.sections import Section, explain
from moesaic.cluster.config.yaml_files import YamlParser
from moesaic.cluster.user_io.byte_sizes import parse_size
from moesaic.protos.errors import ConfigError

ROOT = Path(__file__).parents[3]
CLEAN = "# Café\nmodel: a/b\nattention:\n  kv_cache: 2GB\n  prefix_cache: false\nexperts: {workers: 3}\n"
EXPECTED = Config(model="a/b", attention={"kv_cache": 2 * 10**9, "prefix_cache": False}, experts={"workers": 3})


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("2GB", "2 gb").replace("3", '"3"').replace("false", "No"),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
        f"---\n{CLEAN}\n\nrouter:\ndtype: null\n",
        "model: a/b\nattention.kv_cache: 2g\nattention.prefix_cache: off\nexperts:\n  <<: {workers: 1}\n  workers: 3",
    ],
)
def test_a_file_means_the_same_however_it_was_saved_or_typed(load, content):
    assert load(content) == EXPECTED


def test_an_empty_file_gives_the_defaults(load):
    assert load("") == load("# nothing\n---\n") == Config()


@pytest.mark.parametrize("name", ["010", "1e3", "1:30", "no", "1.10", "2026-01-31", "AUTO"])
def test_a_name_that_looks_like_another_type_stays_as_it_is_written(load, name):
    assert load(f"model: {name}").model == load("", f"model={name}").model == name


def test_a_value_takes_its_type_from_its_key(load):
    config = load(
        "attention: {max_running: 010, max_batch_tokens: 1_000, device: CPU, threads: Auto, cuda_graphs: OFF}\n"
        "peer_timeout_s: 1e1\nchat.date: 20260131\nrevision: AUTO"
    )
    assert config == Config(
        attention={"max_running": 10, "max_batch_tokens": 1000, "device": "cpu", "cuda_graphs": False},
        peer_timeout_s=10.0,
        chat={"date": datetime.date(2026, 1, 31)},
    )


def test_a_merge_key_copies_in_other_sections_and_the_first_of_them_wins(load):
    config = load("attention: &pool {workers: 2, threads: 3}\nexperts: {<<: [{threads: 5}, *pool], copies: 2}")
    assert (config.experts.workers, config.experts.threads, config.experts.copies) == (2, 5, 2)


def test_an_empty_value_resets_a_key_but_not_a_section(load):
    assert load(CLEAN, "experts={workers: }").experts.workers == "auto"
    assert load(CLEAN, "experts=", "attention=null") == EXPECTED


def test_a_list_of_sections_is_an_ordinary_field():
    class Pool(Section):
        workers: Count

    class Pools(Section):
        pools: tuple[Pool, ...]

    def validate(text):
        return Pools.model_validate(YamlParser("text").parse(text))

    assert validate("pools: [{workers: 2}]").pools == (Pool(workers=2),)
    for pool, message in [("{workers: 0}", "must be a whole number from 1"), ("{}", "is missing")]:
        with pytest.raises(ValidationError) as caught:
            validate(f"pools: [{{workers: 2}}, {pool}]")
        assert explain(caught.value, [], "key", "").startswith(f"pools.1.workers {message}")


def test_overrides_beat_the_file_and_each_other(load):
    config = load(CLEAN, "experts.workers=1", "experts.workers = 0", "attention={kv_cache: 512MiB}", "model=x=y")
    assert (config.experts.workers, config.attention.kv_cache, config.model) == (0, 512 << 20, "x=y")
    assert config.attention.prefix_cache is False


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("experts.wrokers", "experts.workers"),
        ("expert.workers", "experts.workers"),
        ("kv_cache", "attention.kv_cache"),
        ("router.kv_cache", "attention.kv_cache"),
        ("max-model-len", "max_model_len"),
        ("Model", "model"),
        ("router.port", "router.grpc_port"),
        ("experts_workers", "experts.workers"),
        ("router.tls.cerificate", "router.tls.certificate"),
    ],
)
def test_a_wrong_key_gets_the_nearest_right_one(load, typed, meant):
    for arguments in [(f"{typed}: 1",), (f"{typed}:",), ("", f"{typed}=1")]:
        with pytest.raises(ConfigError, match=f"^unknown config key '{typed}': did you mean '{meant}'"):
            load(*arguments)


@pytest.mark.parametrize(
    "typed", ["lora", "lora.enabled", "quantization", "tensor_parallel_size", "trust_remote_code", "swap", "x" * 200]
)
def test_a_key_that_is_like_no_other_gets_no_suggestion(load, typed):
    with pytest.raises(ConfigError, match=f"^unknown config key '{typed}'; docs/configuration.md lists the keys$"):
        load(f"{typed}: 1")


@pytest.mark.parametrize(
    "arguments",
    [
        ["router:\n  allowed_origins:\n    - https://a.example\n    - http://localhost:3000\n"],
        ["router: {allowed_origins: [https://a.example, 'http://localhost:3000']}"],
        ["router.allowed_origins: HTTPS://A.example:443/, http://localhost:3000"],
        ["router.allowed_origins: ['*']", "router.allowed_origins=https://a.example,http://localhost:3000"],
        ["", "router.allowed_origins=[https://a.example,http://localhost:3000]"],
        ["", 'router.allowed_origins=["https://a.example", "http://localhost:3000"]'],
        ["", "router={allowed_origins: [https://a.example, http://localhost:3000]}"],
    ],
)
def test_a_list_means_the_same_in_a_file_and_on_the_command_line(load, arguments):
    assert load(*arguments).router.allowed_origins == ("https://a.example", "http://localhost:3000")


def test_a_list_may_be_emptied_or_allow_all(load):
    listed = "router.allowed_origins: [https://a.example]"
    for text, origins in [("[]", ()), ("", ()), ("*", ("*",)), ('["*"]', ("*",))]:
        assert load(listed, f"router.allowed_origins={text}").router.allowed_origins == origins


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("experts: {workers: -1}", "experts.workers must be auto or a whole number from 0 to 1024, not '-1'"),
        ("attention: {workers: 0}", "attention.workers must be auto or a whole number from 1"),
        ("attention: {workers: true}", "not 'true'"),
        ("attention:\n  kv_cache: 1,5 GB", "attention.kv_cache must be auto or a size such as"),
        ("router: {grpc_port: 70000}", "from 0 to 65535"),
        ("dtype: float64", "auto or bfloat16 or float16 or float32"),
        ("peer_timeout_s: nan", "a number above 0"),
        ("version: 2", "needs a later Moesaic"),
        ("experts: {copies: 0}", "experts.copies must be a whole number from 1"),
        ("router.fallback.address: http://other/v1", "a gRPC address, as HOST:PORT"),
        ("experts: 3", "experts is a section"),
        ("model: [a, b]", "model must be a name, not ['a', 'b']"),
        ("model: {name: a}", "model must be a name, not a section"),
        ("attention.max_running: 1.000", "a whole number from 1 to 2147483647, not '1.000'"),
        ("attention.max_running: 1:30", "not '1:30'"),
        ("attention.cuda_graphs: |\n  a\n  b", "attention.cuda_graphs must be true or false, not 'a\\nb'"),
        ("sampling.top_p: 1.5", "sampling.top_p must be a number from 0 to 1, not '1.5'"),
        ("chat.date: 86400", "chat.date must be auto or a date such as"),
        ("experts.workers: 1\nexperts: {workers: 2}", "line 2: experts.workers is set twice"),
        ("experts: 3\nexperts.workers: 2", "line 2: experts is set twice"),
        ("experts: {<<: 3}", "'<<' takes a section"),
        ("[a]: 1", "a key must be a single name"),
        ("router.allowed_origins: [chat.example.com]", "a list of origins such as"),
        ("router.allowed_origins: [https://a.example/chat]", "a list of origins such as"),
        ("router.allowed_origins: [[https://a.example]]", "a list of origins such as"),
        ("router.allowed_origins: [*]", "line 1: YAML needs quotes"),
        ("dtype: auto\ndtype: float32", "line 2: dtype is set twice"),
        ("experts:\n\tworkers: 3", "line 2: YAML allows no tabs"),
        ("a: &a {b: *a}", "line 1: this is nested too deeply, or contains itself"),
        ("just words", "'key: value'"),
        (b"\nmodel: caf\xe9", "is not UTF-8 text at line 2"),
        (b"\xef\xbb\xbf\n\n\xe9", "is not UTF-8 text at line 3"),
        ("\nmodel: a".encode("utf-16")[:-1], "is not UTF-16-LE text at line 2"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(load, content, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)) as error:
        load(content)
    assert "\n" not in str(error.value)


def test_a_missing_file_or_value_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file"):
        load_config(tmp_path / "absent.yaml")
    with pytest.raises(ConfigError, match="KEY=VALUE"):
        load_config(None, ["experts.workers"])


@pytest.mark.parametrize(
    ("text", "size"), [("512MiB", 512 << 20), ("2 gb", 2 * 10**9), ("1.5Gi", 3 << 29), (".5 KB", 500), ("4096", 4096)]
)
def test_a_size_is_decimal_unless_its_unit_has_an_i(text, size):
    assert parse_size(text) == size


def test_every_key_is_documented():
    documented = re.findall(r"^\| `([\w.]+)` \|", (ROOT / "docs" / "configuration.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(config_keys())
