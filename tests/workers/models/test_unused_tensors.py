"""A tensor that the model would not use is refused by name, unless its family is known to publish it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import edit_json, write_granite
from tests.support.families import CONFIGS, write_family, write_fp8


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folders = {}

    def original(family):
        if family not in folders:
            folder = tmp_path_factory.mktemp(family)
            if family.startswith("granite"):
                folders[family] = write_granite(folder, shared_intermediate_size=16 * family.count("shared"))
            else:
                folders[family] = write_family(folder, family)
        return folders[family]

    return original


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda family: shutil.copytree(originals(family), tmp_path / family)


def add_tensors(folder, *names):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {name: torch.ones(4) for name in names}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("family", ["granitemoe", "granitemoeshared", *CONFIGS])
def test_a_layer_that_the_config_lacks_is_refused(copy_of, family):
    folder = copy_of(family)
    depth = open_model(folder).spec.depth - 1
    edit_json(folder / "config.json", num_hidden_layers=depth, layer_types=None)
    with pytest.raises(CheckpointError, match=rf"no place for the tensor model\.layers\.{depth}\..*nor for \d+ more"):
        open_model(folder)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mixtral", "model.layers.0.self_attn.q_proj.bias"),
        ("mixtral", "model.layers.3.eh_proj.weight"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.8.w1.weight"),
        ("deepseek_v2", "model.layers.1.mlp.gate.e_score_correction_bias"),
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
        ("glm4_moe", "model.layers.0.self_attn.o_proj.bias"),
        ("gpt_oss", "model.layers.0.self_attn.q_norm.weight"),
        ("granitemoe", "model.layers.0.shared_mlp.input_linear.weight"),
        ("olmoe", "lm_head.bias"),
        ("qwen2_moe", "model.layers.0.self_attn.q_proj.lora_A.weight"),
        ("qwen3_moe", "model.layers.0.mlp.shared_expert_gate.weight"),
    ],
)
def test_a_tensor_that_nothing_reads_is_named(copy_of, family, name):
    with pytest.raises(CheckpointError, match=rf"no place for the tensor {name} in \S*model\.safetensors:"):
        open_model(add_tensors(copy_of(family), name))


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_a_prediction_layer_is_set_aside(copy_of, family):
    parts = ("eh_proj", "enorm", "embed_tokens", "shared_head.head", "mlp.experts.0.up_proj", "self_attn.o_proj")
    folder = add_tensors(copy_of(family), *(f"model.layers.3.{part}.weight" for part in parts))
    assert len(open_model(folder).weights.layers) == 3


def test_stored_frequencies_and_scales_of_rows_are_set_aside(copy_of, tmp_path):
    parts = ("rotary_emb.inv_freq", "q_proj.input_scale", "k_scale", "v_proj.v_scale")
    folder = write_fp8(copy_of("qwen3_moe"), tmp_path / "fp8")
    assert open_model(add_tensors(folder, *(f"model.layers.0.self_attn.{part}" for part in parts))).spec.depth == 3


def test_a_shared_expert_of_no_width_is_set_aside(tmp_path):
    folder = write_family(tmp_path, "qwen2_moe")
    tensors = load_file(folder / "model.safetensors")
    emptied = {name: (tensor[:0] if ".shared_expert." in name else tensor).clone() for name, tensor in tensors.items()}
    save_file(emptied, folder / "model.safetensors")
    edit_json(folder / "config.json", shared_expert_intermediate_size=0)
    assert open_model(folder).weights.moe_layers[0].shared is None


def test_a_tensor_that_the_index_leaves_out_is_named_too(copy_of):
    folder = copy_of("mixtral")
    index = {"weight_map": dict.fromkeys(load_file(folder / "model.safetensors"), "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    open_model(folder)
    with pytest.raises(CheckpointError, match=r"q_proj\.bias"):
        open_model(add_tensors(folder, "model.layers.0.self_attn.q_proj.bias"))
