"""Downloads, with the real hub client against a stand-in for the hub on loopback."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from moesaic.cluster.download.model_folder import fetch_config, fetch_model, local_copy
from moesaic.protos.errors import CheckpointError, ConfigError
from moesaic.workers.models.checkpoint.index import INDEX
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import edit_json
from tests.support.hubs import COMMIT, MODEL
from tests.support.tiktoken_files import write_tiktoken


def test_a_model_is_downloaded_once_and_mended_if_its_weights_go(hub):
    folder = fetch_model(MODEL).folder
    assert folder == hub.cache / "snapshots" / COMMIT
    hub.paths.clear()
    assert (fetch_model(MODEL).folder, hub.paths) == (folder, [])
    (folder / "model.safetensors").resolve().unlink()
    assert fetch_model(MODEL).folder == folder
    assert any("model.safetensors" in path for path in hub.paths)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda folder: edit_json(folder / "config.json", model_type="gpt2"), "'gpt2' is not supported"),
        (
            lambda folder: (folder / "hf_quant_config.json").write_text("{}"),
            "quant_algo in hf_quant_config.json is None",
        ),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, change, cause):
    change(hub.folder)
    with pytest.raises(CheckpointError, match=cause):
        fetch_model(MODEL)
    assert not any("safetensors" in path for path in hub.paths)


def test_another_node_downloads_the_revision_that_the_head_has(hub):
    on_head = Path("/absent/models--org--tiny/snapshots", COMMIT)
    assert open_model(local_copy(MODEL, on_head, weights=True)).folder.name == COMMIT
    assert not any("main" in path for path in hub.paths)
    with pytest.raises(CheckpointError, match="its node has no folder /absent"):
        local_copy("/absent", Path("/absent"), weights=True)


def test_the_shards_are_those_that_the_index_names(hub):
    shard = (hub.folder / "model.safetensors").rename(hub.folder / "mtp.safetensors")
    shutil.copy(shard, hub.folder / "consolidated.safetensors")
    (hub.folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(load_file(shard), shard.name)}))
    assert fetch_model(MODEL).folder.name == COMMIT
    assert not any("consolidated" in path for path in hub.paths)


def test_a_plan_needs_only_the_config(hub):
    assert [path.name for path in fetch_config(MODEL).iterdir()] == ["config.json"]


def test_an_unknown_id_is_named(hub):
    with pytest.raises(CheckpointError, match="'org/absent' is not a folder, and downloading it"):
        fetch_model("org/absent")


def test_a_wrong_path_is_not_taken_for_an_id(tiny):
    for name in (str(tiny / "absent"), "~no-such-user/model"):
        with pytest.raises(CheckpointError, match="there is no folder"):
            fetch_model(name)
    with pytest.raises(CheckpointError, match="is a file"):
        fetch_model(str(tiny / "config.json"))


def test_a_folder_has_no_revisions(tiny):
    with pytest.raises(ConfigError, match=r"revision is 'v1', but .* is a folder"):
        fetch_model(str(tiny), "v1")


def test_kimis_tokenizer_and_a_processors_template_are_fetched_and_digested_but_no_code(hub):
    (hub.folder / "tokenizer.json").unlink()
    (write_tiktoken(hub.folder) / "chat_template.json").write_text('{"chat_template": ""}')
    model = fetch_model(MODEL)
    assert {"tiktoken.model", "chat_template.jinja", "chat_template.json"} <= model.digests.keys()
    assert not list(model.folder.glob("*.py"))
