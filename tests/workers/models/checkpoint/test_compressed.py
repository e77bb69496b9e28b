"""Checkpoints that the compressed-tensors library has made are read as it reads them, or refused."""

import json

import pytest
import torch

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.model import describe_model, open_model
from tests.support.checkpoints import edit_json, write_granite
from tests.support.compressed import QUANTIZABLE, compress, decompress, load_tensors, save_copy
from tests.support.runners import prompt_scores

TOKENS = list(range(5, 200, 7))
EXPERT = "model.layers.1.block_sparse_moe.experts.2.up_proj.weight"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_granite(tmp_path_factory.mktemp("plain"), **QUANTIZABLE, num_hidden_layers=2)


@pytest.fixture(scope="module")
def packed(plain, tmp_path_factory):
    return compress(plain, tmp_path_factory.mktemp("packed") / "model", num_bits=4, group_size=32, symmetric=False)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    "weights",
    [
        {"num_bits": 4, "group_size": 64, "actorder": "weight"},
        {"num_bits": 4, "group_size": 32, "symmetric": False},
        {"num_bits": 8, "strategy": "channel"},
        {"num_bits": 8, "group_size": 32, "symmetric": False},
    ],
    ids=str,
)
def test_packed_weights_give_what_their_decompressed_copy_gives(plain, tmp_path, weights):
    packed = compress(plain, tmp_path / "packed", **weights)
    expected = prompt_scores(decompress(packed, tmp_path / "unpacked"), TOKENS)
    torch.testing.assert_close(prompt_scores(packed, TOKENS), expected, rtol=0, atol=1e-4)
    assert (prompt_scores(plain, TOKENS) - expected).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("place", "key", "value"),
    [
        ("weights", "actorder", "other"),
        ("weights", "num_bits", 3),
        ("weights", "type", "float"),
        ("weights", "strategy", "block"),
        ("group", "input_activations", {"num_bits": 8}),
        ("group", "format", "marlin-24"),
        ("top", "transform_config", {"config_groups": {}}),
        ("top", "kv_cache_scheme", {"num_bits": 8}),
        ("top", "moesaic_format_version", 2),
    ],
)
def test_a_scheme_that_cannot_be_honoured_is_refused_from_the_config_alone(packed, tmp_path, place, key, value):
    config = config_of(packed)
    [group] = config["config_groups"].values()
    {"top": config, "group": group, "weights": group["weights"]}[place][key] = value
    (tmp_path / "config.json").write_bytes((packed / "config.json").read_bytes())
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(CheckpointError, match=key.replace("moesaic_format_", "format ")):
        describe_model(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"_g_idx": torch.zeros(191, dtype=torch.int32)}, r"up_proj.weight_g_idx .* has shape"),
        ({"_zero_point": None}, f"no tensor {EXPERT}_zero_point"),
        ({"_scale": torch.ones(64, 12)}, "12 scales for a row of 192"),
        ({"_packed": None, "_scale": None, "": torch.ones(64, 192)}, "quantized unlike the other experts"),
    ],
)
def test_tensors_that_cannot_be_honoured_are_named(packed, tmp_path, changes, cause):
    tensors = load_tensors(packed) | {EXPERT + suffix: tensor for suffix, tensor in changes.items()}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    with pytest.raises(CheckpointError, match=cause):
        open_model(save_copy(packed, tmp_path / "model", tensors, config_of(packed)))
