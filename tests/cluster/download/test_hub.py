"""Downloads, with the real hub client against a stand-in for the hub on loopback."""

import json
import os
import shutil

import pytest
from safetensors.numpy import load_file

from moesaic.cluster.download.model_folder import fetch_model
from moesaic.protos.errors import CheckpointError, ConfigError
from moesaic.workers.models.checkpoint.index import INDEX
from tests.support.checkpoints import edit_json
from tests.support.hubs import COMMIT, Hub


@pytest.fixture
def hub(tiny, tmp_path):
    with Hub(tiny, tmp_path) as server:
        yield server


def test_a_model_is_downloaded_once_and_mended_if_its_weights_go(hub):
    first = hub.fetch()
    assert first.stdout.strip().endswith(COMMIT), first.stderr
    assert (hub.fetch().stdout, hub.paths) == (first.stdout, [])
    os.remove(os.path.realpath(f"{first.stdout.strip()}/model.safetensors"))  # noqa: PTH107
    assert hub.fetch().stdout == first.stdout
    assert any("model.safetensors" in path for path in hub.paths)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda folder: edit_json(folder / "config.json", model_type="llama"), "'llama' is not supported"),
        (
            lambda folder: (folder / "hf_quant_config.json").write_text("{}"),
            "'modelopt, in hf_quant_config.json' is not",
        ),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, change, cause):
    change(hub.folder)
    assert cause in hub.fetch().stderr
    assert not any("safetensors" in path for path in hub.paths)


def test_another_node_downloads_the_revision_that_the_head_has(hub):
    on_head = f"Path('/absent/models--org--tiny/snapshots/{COMMIT}')"
    result = hub.fetch(call=f"open_model(local_copy({{!r}}, {on_head}, True)).folder")
    assert result.stdout.strip().endswith(COMMIT), result.stderr
    assert not any("main" in path for path in hub.paths)
    assert "its node has no folder /absent" in hub.fetch("/absent", "local_copy({!r}, Path('/absent'), True)").stderr


def test_the_shards_are_those_that_the_index_names(hub):
    shard = (hub.folder / "model.safetensors").rename(hub.folder / "mtp.safetensors")
    shutil.copy(shard, hub.folder / "consolidated.safetensors")
    (hub.folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(load_file(shard), shard.name)}))
    assert (result := hub.fetch()).stdout.strip().endswith(COMMIT), result.stderr
    assert not any("consolidated" in path for path in hub.paths)


def test_a_plan_needs_only_the_config(hub):
    assert hub.fetch(call="[path.name for path in fetch_config({!r}).iterdir()]").stdout == "['config.json']\n"


def test_an_unknown_id_is_named(hub):
    assert "'org/absent' is not a folder, and downloading it" in hub.fetch("org/absent").stderr


def test_a_wrong_path_is_not_taken_for_an_id(tiny):
    for name in (str(tiny / "absent"), "~no-such-user/model"):
        with pytest.raises(CheckpointError, match="there is no folder"):
            fetch_model(name)
    with pytest.raises(CheckpointError, match="is a file"):
        fetch_model(str(tiny / "config.json"))


def test_a_folder_has_no_revisions(tiny):
    with pytest.raises(ConfigError, match=r"revision is 'v1', but .* is a folder"):
        fetch_model(str(tiny), "v1")
