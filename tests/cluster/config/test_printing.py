from pathlib import Path

import pytest

from moesaic.cluster.config.loader import load_config, parse_config
from moesaic.cluster.config.printing import as_yaml
from tests.support.processes import moesaic

ROOT = Path(__file__).parents[3]
FILES = [*sorted((ROOT / "deploy/configs").glob("*.yaml")), ROOT / "tests/compatibility/v0_1_0/every_key.yaml"]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_printed_config_reads_back_the_same(path):
    config = load_config(path)
    assert parse_config(as_yaml(config), "the printed config") == config


@pytest.mark.parametrize("name", ["null", "~", "010", "a: b #c", "模型"])
def test_a_name_that_yaml_could_misread_is_kept(name):
    config = load_config(None, [f"router.model_name={name}"])
    assert parse_config(as_yaml(config), "the printed config").router.model_name == name


def test_the_command_checks_a_file_without_a_cluster(tmp_path):
    (path := tmp_path / "cluster.yaml").write_text("experts.workers: 3\ndeployments: [{model: small}]")
    printed = moesaic("config", "--config", path, "--set", "router.max_requests=9").stdout
    assert parse_config(printed, "the output") == load_config(path, ["router.max_requests=9"])
    refused = moesaic("config", "--config", path, "--set", f"router.keys_file={path}")
    assert refused.returncode == 1
    assert "out of place" in refused.stderr
