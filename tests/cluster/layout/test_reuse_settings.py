"""What the settings for KV tiers and speculation become, and which are refused."""

from dataclasses import replace

import pytest

from moesaic.cluster.config.loader import load_config
from moesaic.cluster.download.deployment_models import fetch_for
from moesaic.cluster.layout.initial import lay_out
from moesaic.cluster.layout.node_assignment import Node
from moesaic.cluster.planning.estimates.model_sizes import ModelSizes
from moesaic.protos.contracts.roles import Role
from moesaic.protos.errors import MoesaicError
from tests.support.checkpoints import edit_json
from tests.support.dense import write_dense
from tests.support.families import write_family
from tests.support.hybrid_families import write_hybrid
from tests.support.prediction_layers import write_predicting

NODE = Node("node", "127.0.0.1", 2, 64 << 30)


def config_of(folder, settings):
    return load_config(None, [f"model={folder}", *(f"{key}={value}" for key, value in settings.items())])


def layout_of(folder, settings, node=NODE):
    config = config_of(folder, settings)
    return lay_out(config, fetch_for(config, weights=True), [node])


def test_by_default_drafts_come_from_the_text_and_only_gpus_have_a_tier(tiny):
    usual = layout_of(tiny, {}).attention
    assert (usual.speculation.method, usual.kv_dram_bytes, usual.kv_disk_bytes) == ("suffix", 0, 0)
    assert 8 << 30 < layout_of(tiny, {}, replace(NODE, gpus=1)).attention.kv_dram_bytes <= 16 << 30
    assert not layout_of(tiny, {"attention.prefix_cache": False}, replace(NODE, gpus=1)).attention.kv_dram_bytes


@pytest.mark.parametrize("method", ["mtp", "draft"])
def test_the_layout_and_the_plan_count_the_weights_that_draft(tmp_path, method):
    folder = write_predicting(tmp_path, "deepseek_v3")[0]
    settings = (
        {"speculation.method": "mtp"} if method == "mtp" else {"speculation.draft_model": write_dense(tmp_path / "d")}
    )
    plain, drafting = (layout_of(folder, {"attention.kv_cache": "8MiB"} | own) for own in ({}, settings))
    more_bytes = drafting.first(Role.ATTENTION).need.reserved_bytes - plain.first(Role.ATTENTION).need.reserved_bytes
    assert more_bytes == ModelSizes.of(folder, config_of(folder, settings)).weights.drafting_bytes > 300_000
    plain, drafting = (layout_of(folder, {"attention.max_running": 16} | own) for own in ({}, settings))
    assert drafting.attention.kv_cache_bytes > 1.1 * plain.attention.kv_cache_bytes  # for the drafter's cache


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"speculation.method": "draft"}, "needs speculation.draft_model"),
        ({"speculation.method": "mtp"}, "needs the prediction layer of DeepSeek"),
        ({"speculation.method": "suffix", "speculation.draft_model": "a/b"}, "takes none"),
        ({"speculation.draft_model": "/nowhere"}, "speculation.draft_model: there is no folder /nowhere"),
        ({"speculation.tokens": 32}, "speculation.tokens"),
        ({"attention.kv_disk": "1GB", "attention.prefix_cache": False}, "attention.prefix_cache is false"),
        ({"attention.kv_dram": "1TB"}, "attention.kv_dram is .*, but the workers leave only"),
        ({"attention.kv_disk": "auto"}, "attention.kv_disk .* a size"),
        ({"attention.kv_disk_path": "off"}, "attention.kv_disk_path .* auto or a folder"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tiny, settings, cause):
    with pytest.raises(MoesaicError, match=cause):
        layout_of(tiny, settings)


def test_a_checkpoint_without_its_prediction_layer_is_refused(tmp_path):
    with pytest.raises(MoesaicError, match=r"has no model.layers.3.eh_proj.weight"):
        layout_of(write_family(tmp_path, "glm4_moe"), {"speculation.method": "mtp"})


def test_a_draft_model_must_have_the_same_tokens_and_no_recurrent_layers(tiny, tmp_path):
    with pytest.raises(MoesaicError, match="has recurrent layers"):
        layout_of(tiny, {"speculation.draft_model": write_hybrid(tmp_path / "recurrent", "qwen3_next")})
    other = write_dense(tmp_path / "other")
    edit_json(other / "tokenizer.json", model={"type": "BPE", "vocab": {"a": 0}, "merges": []})
    with pytest.raises(MoesaicError, match="has another vocabulary"):
        layout_of(tiny, {"speculation.draft_model": other})
