"""A checkpoint that is damaged or unsupported stops the start, with a line that names the cause."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint.index import Checkpoint
from moesaic.workers.models.model import describe_model, open_model
from tests.support.checkpoints import edit_json, write_granite


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    """A folder, and a shard in it that holds nothing but experts."""
    folder = write_granite(tmp_path, save_options={"max_shard_size": "100KB"})
    homes = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    shard = homes["model.layers.2.block_sparse_moe.input_linear.weight"]
    assert list(homes.values()).count(shard) == 1
    return folder, folder / shard


def test_a_missing_shard_is_named(sharded):
    folder, shard = sharded
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"cannot read shard {shard}"):
        open_model(folder)


@pytest.mark.parametrize("keep", [0, 5, 50, -1])
def test_a_short_shard_is_named(sharded, keep):
    folder, shard = sharded
    shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(CheckpointError, match=f"{shard} is cut short"):
        open_model(folder)


def test_the_index_decides_which_shard_holds_a_tensor(sharded):
    folder, shard = sharded
    index = folder / "model.safetensors.index.json"
    homes = json.loads(index.read_text())["weight_map"]
    stale = load_file(folder / homes["model.norm.weight"])["model.norm.weight"] * 0
    save_file({name: tensor.clone() for name, tensor in load_file(shard).items()} | {"model.norm.weight": stale}, shard)
    assert open_model(folder).weights.ends.norm.stored.path.name == homes["model.norm.weight"]
    edit_json(index, weight_map=homes | {"model.norm.weight": shard.name})
    assert open_model(folder).weights.ends.norm.stored.path == shard
    edit_json(index, weight_map=homes | {"model.embed_tokens.weight": shard.name})
    with pytest.raises(CheckpointError, match=f"embed_tokens.weight in {shard}, which does not hold it"):
        open_model(folder)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>Not Found</html>", "not a safetensors file"),
        (b"\2\0\0\0\0\0\0\0[]", "damaged header"),
    ],
)
def test_a_file_of_another_kind_is_named(folder, content, cause):
    (folder / "model.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match=cause):
        open_model(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported; supported: .*granitemoe"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq'"),
        ({"hidden_act": "gelu"}, "hidden_act .* is 'gelu'"),
        ({"rope_scaling": {"type": "mystery"}}, "RoPE type .* is 'mystery'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "factor .* is missing"),
        ({"hidden_size": None}, "hidden_size .* is missing"),
        ({"num_experts_per_tok": 9}, "9 of 8 experts"),
        ({"tie_word_embeddings": False}, "no lm_head.weight"),
        ({"num_hidden_layers": 4}, "no tensor model.layers.3"),
        ({"intermediate_size": 44}, r"shape \(8, 86, 72\), but config.json implies \(8, 88, 72\)"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=cause):
        open_model(folder)


def test_the_old_spelling_of_rope_means_the_same(folder, tiny):
    edit_json(folder / "config.json", rope_parameters=None, rope_scaling=None, rope_theta=700)
    assert describe_model(folder) == describe_model(tiny)


def test_the_fingerprint_follows_each_single_tensor_and_not_the_folder(folder, tiny):
    shard = folder / "model.safetensors"
    original = shard.read_bytes()
    fingerprints = {open_model(tiny).fingerprint}
    assert open_model(folder).fingerprint in fingerprints
    for extent in (extents := list(Checkpoint(tiny))):
        changed = bytearray(original)
        changed[extent.offset + extent.nbytes // 2] ^= 1
        shard.write_bytes(changed)
        fingerprints.add(open_model(folder).fingerprint)
    assert len(fingerprints) == 1 + len(extents)


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.mark.parametrize(
    "name", ["model.safetensors", "model.safetensors.index.json", "config.json", "tokenizer.json", "tokenizer.model"]
)
def test_a_git_lfs_pointer_gets_a_hint(folder, name):
    (folder / "tokenizer.json").unlink()
    (folder / name).write_text(POINTER)
    with pytest.raises(CheckpointError, match=f"{folder / name} is a Git LFS pointer.*git lfs pull"):
        open_model(folder)


def test_a_pointer_in_place_of_a_file_that_is_not_read_is_harmless(folder, tiny):
    (folder / "tokenizer.model").write_text(POINTER)
    assert open_model(folder).spec == describe_model(tiny)
