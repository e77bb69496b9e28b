import pytest

from moesaic.cluster.config.deployments import listed_deployments, served_name
from moesaic.cluster.config.loader import load_config
from moesaic.protos.errors import ConfigError

CONFIG = """
model: big
revision: v1
attention.max_running: 7
peer_timeout_s: 3
deployments:
  - model: tuned
    name: big
    share: 0.1
    attention: {workers: 2}
  - model: Qwen3.5
    experts.workers: 0
"""


def test_a_share_inherits_its_names_settings_and_a_new_name_has_the_defaults(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    listed = listed_deployments(load_config(tmp_path / "config.yaml"))
    assert [(served_name(own), own.model, share) for own, share in listed] == [
        ("big", "big", 0.9),
        ("big", "tuned", 0.1),
        ("Qwen3.5", "Qwen3.5", 1),
    ]
    settings = [
        (own.revision, own.attention.max_running, own.attention.workers, own.peer_timeout_s) for own, _ in listed
    ]
    assert settings == [("v1", 7, "auto", 3), ("auto", 7, 2, 3), ("auto", 256, "auto", 3)]


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ("[{model: big}]", "'big' is served twice"),
        ("[{model: a, share: 0.5}]", "one deployment of 'a' must have no share"),
        ("[{model: a, name: big, share: 0.7}, {model: b, name: big, share: 0.3}]", "add up to less than 1"),
        ("[{model: a, name: big, share: 10}]", "deployments.0.share must be a number between 0 and 1, not '10'"),
        ("[{name: a}]", "deployments.0.model is missing"),
        ("[{model: a, router.host: b}]", "unknown config key 'deployments.0.router.host'"),
        ("[{model: a, attention.workers: many}]", "deployments.0.attention.workers must be"),
        ("[a]", "deployments must be a list of up to 31 sections"),
    ],
)
def test_a_mistake_in_the_list_is_named(listed, cause):
    with pytest.raises(ConfigError, match=cause):
        listed_deployments(load_config(None, ["model=big", f"deployments={listed}"]))
