"""Which deployments get an encoder pool."""

import json
import pickle
import shutil
from dataclasses import replace

import pytest

from moesaic.cluster.config.loader import load_config
from moesaic.cluster.layout.beside import lay_out_all
from moesaic.cluster.layout.node_assignment import Node
from moesaic.protos.errors import ConfigError, InvalidRequestError
from moesaic.router.messages.build_request import build_request
from moesaic.router.prompts.builder import PromptBuilder
from moesaic.workers.models.model import open_model
from tests.support.images import chats, vision_model

NODE = Node("node", "127.0.0.1", cpus=8, memory_bytes=64 << 30)


def lay_out(folder, *settings, node=NODE, deployments=1):
    return lay_out_all([(load_config(None, list(settings)), open_model(folder))] * deployments, [node])[0]


def ids(layout):
    return [worker.settings.id for worker in layout.workers]


def assert_refuses_images(layout, cause):
    assert not [name for name in ids(layout) if "encoder" in name]
    with pytest.raises(InvalidRequestError, match=f"takes no images: .*{cause}"):
        PromptBuilder(layout.deployment).tokenize(build_request(chats()[0], {}).SerializeToString())


@pytest.mark.parametrize("node", [NODE, replace(NODE, gpus=4)])
def test_each_group_gets_one_on_the_cpus_and_the_other_workers_stay_as_they_were(node):
    layout, for_text = (lay_out(vision_model(), "groups=2", f"encoder.workers={own}", node=node) for own in ("auto", 0))
    encoders = [worker for worker in layout.workers if worker.need.role == "encoder"]
    assert [(own.settings.id, own.need.group, own.need.gpus) for own in encoders] == [
        ("encoder-0", 0, 0),
        ("encoder-1", 1, 0),
    ]
    others = [replace(own.settings, secret="") for own in layout.workers if own not in encoders]
    assert others == [replace(own.settings, secret="") for own in for_text.workers]
    assert layout.attention.kv_cache_bytes == for_text.attention.kv_cache_bytes
    assert_refuses_images(for_text, "encoder.workers is 0")


@pytest.mark.parametrize(("deployments", "memory_bytes"), [(1, 1 << 30), (2, 1800 << 20)])
def test_without_room_for_one_text_is_still_served(deployments, memory_bytes):
    small = {"node": replace(NODE, memory_bytes=memory_bytes), "deployments": deployments}
    settings = "experts.workers=0", "attention.kv_cache=16MiB"
    assert_refuses_images(lay_out(vision_model(), *settings, **small), "encoder worker needs")
    with pytest.raises(ConfigError, match=r"encoder worker needs|not enough memory"):
        lay_out(vision_model(), *settings, "encoder.workers=1", **small)


def test_a_checkpoint_without_a_processor_or_a_tower_serves_text_and_says_why(tiny, tmp_path):
    bare = shutil.copytree(vision_model(), tmp_path / "bare", ignore=shutil.ignore_patterns("preprocessor*"))
    for folder, cause in ((bare, "no preprocessor_config.json"), (tiny, "no vision tower")):
        assert_refuses_images(lay_out(folder), cause)
        with pytest.raises(ConfigError, match=f"encoder.workers is 2, but .*{cause}"):
            lay_out(folder, "encoder.workers=2")
    assert open_model(bare).fingerprint != open_model(vision_model()).fingerprint


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3_vl_moe", {"merge_size": 1}),
        ("qwen3_5_moe", {"patch_size": 3}),
        ("idefics3", {"max_image_size": {"longest_edge": 7}}),
    ],
)
def test_a_processor_that_disagrees_with_the_tower_is_found_at_the_start(tmp_path, family, change):
    path = shutil.copytree(vision_model(family), tmp_path / "model") / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert_refuses_images(lay_out(path.parent), next(iter(change)))


def test_a_config_that_was_saved_without_the_encoder_s_keys_gets_their_defaults():
    config = load_config(None, [])
    old = config.model_copy(update={"autoscale": config.autoscale.model_copy()})
    del old.__dict__["encoder"], old.autoscale.__dict__["encoder"]
    assert pickle.loads(pickle.dumps(old)).model_dump() == config.model_dump()
