"""The families with sparse attention against transformers, past every window, group and selection."""

import json
import random
from collections import Counter

import pytest
import torch

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernel_choice import available_kernels, load_kernels
from moesaic.workers.models.checkpoint.index import Checkpoint
from moesaic.workers.models.model import describe_model, open_model
from tests.support.accuracy import PROMPT, assert_matches_transformers, largest_difference
from tests.support.checkpoints import edit_json
from tests.support.families import extents_in
from tests.support.runners import prompt_scores
from tests.support.triton import triton_kernels
from tests.workers.models.deepseek.checkpoints import SPARSE, read_tensors, write_sparse, write_tensors

LONG_PROMPT = random.Random(1).choices(range(271), k=250)  # the answer then ends a second group of 128


@pytest.mark.parametrize("family", SPARSE)
def test_served_as_published_it_matches_transformers(published, family):
    assert_matches_transformers(published(family))


@pytest.mark.slow
@pytest.mark.parametrize("kernels", available_kernels())
@pytest.mark.parametrize("family", SPARSE)
def test_every_kernel_set_matches(published, family, kernels):
    assert largest_difference(published(family), load_kernels(kernels, torch.float32, 1), LONG_PROMPT, 12) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", SPARSE)
def test_triton_matches(tmp_path, family):
    """The interpreter is slow, so the windows, groups and selections are smaller."""
    rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 10}
    changes = {"compress_rates": rates, "sliding_window": 7, "num_hidden_layers": 3} if family == "deepseek_v4" else {}
    folder = write_sparse(tmp_path, family, index_topk=3, **changes)
    assert largest_difference(folder, triton_kernels(torch.float32), PROMPT[:19], 3, batch_tokens=13) < 1e-4


@pytest.mark.parametrize(
    ("family", "names"), [*((family, "transformers") for family in SPARSE), ("deepseek_v4", "converted back")]
)
def test_as_transformers_saves_it_it_has_the_same_scores(published, tmp_path, family, names):
    saved = write_sparse(tmp_path, family, names)
    assert torch.equal(prompt_scores(saved, PROMPT), prompt_scores(published(family), PROMPT))


@pytest.mark.parametrize("family", SPARSE)
def test_every_byte_but_those_of_the_prediction_layer_has_one_place(published, family):
    used = Counter()
    for extent in extents_in(open_model(published(family)).weights):
        used[extent.name] += extent.nbytes
    stored = Checkpoint(published(family))
    assert used == {own.name: own.nbytes for own in stored if "eh_proj" not in own.name and "mtp" not in own.name}


@pytest.mark.parametrize("family", SPARSE)
def test_a_spec_counts_the_matrices_that_its_checkpoint_has(published, family):
    model = open_model(published(family))
    for layer, weights in zip(model.spec.layers, model.weights.layers, strict=True):
        assert 4 * layer.mixer.matrix_elements(model.spec.width) == weights.mixer.memory_bytes(4)


@pytest.mark.parametrize(
    "sharing",
    [
        {"index_topk_freq": 2, "index_skip_topk_offset": 1},
        pytest.param({"index_topk_pattern": "FSSF"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_sharing_can_be_turned_on_for_a_checkpoint_with_every_indexer(tmp_path, sharing):
    folder = write_sparse(tmp_path, "glm_moe_dsa", indexer_types=None)
    unshared = prompt_scores(folder, PROMPT)
    edit_json(folder / "config.json", **sharing)
    assert largest_difference(folder, load_kernels("auto", torch.float32, 1), PROMPT, 2) < 1e-4
    assert not torch.equal(prompt_scores(folder, PROMPT), unshared)


@pytest.mark.slow
@pytest.mark.parametrize("ratios", [[0, 0], [128, 128]], ids=str)
def test_v4_matches_with_one_kind_of_layer(tmp_path, ratios):
    folder = write_sparse(tmp_path, "deepseek_v4", num_hidden_layers=2, compress_ratios=ratios, num_hash_layers=0)
    assert largest_difference(folder, load_kernels("auto", torch.float32, 1), PROMPT, 2) < 1e-4


def test_a_table_may_list_an_expert_twice_but_not_one_that_does_not_exist(tmp_path):
    folder, name = write_sparse(tmp_path, "deepseek_v4"), "layers.0.ffn.gate.tid2eid"
    write_tensors(folder, read_tensors(folder) | {name: torch.randint(4, (271, 3))})
    assert largest_difference(folder, load_kernels("auto", torch.float32, 1), PROMPT[:40], 2) < 1e-4
    write_tensors(folder, read_tensors(folder) | {name: torch.full((271, 3), 8)})
    with pytest.raises(CheckpointError, match=r"tid2eid .* not among the model's 8"):
        prompt_scores(folder, PROMPT)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("deepseek_v32", {"index_head_dim": 40}, "index_head_dim .* is 40, but only multiples of 16"),
        ("deepseek_v32", {"index_topk": 10_000}, "index_topk .* at most 8192"),
        ("deepseek_v32", {"q_lora_rank": None}, "q_lora_rank .* is missing"),
        ("deepseek_v32", {"layer_types": ["full_attention"] * 3}, "layer_types"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full"] * 2}, "first layer share a selection"),
        ("glm_moe_dsa", {"indexer_types": None, "index_topk_pattern": "FSXF"}, "index_topk_pattern"),
        ("deepseek_v4", {"compress_ratios": [0, 4, 8, 4]}, "compress_ratios .* 0, 4 or 128"),
        ("deepseek_v4", {"compress_ratios": [0, [4]]}, "compress_ratios"),
        ("deepseek_v4", {"hc_mult": 2}, "hc_mult .* is 2"),
        ("deepseek_v4", {"head_dim": 1024}, "head_dim .* up to 512"),
        ("deepseek_v4", {"o_groups": 4}, "6 heads in 4 output groups"),
        ("deepseek_v4", {"scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, family, changes, cause):
    (tmp_path / "config.json").write_text(json.dumps(SPARSE[family] | {"model_type": family} | changes))
    with pytest.raises(CheckpointError, match=cause):
        describe_model(tmp_path)
