"""The families that are DeepSeek-V3 under other names."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.accuracy import PROMPT, assert_matches_transformers
from tests.support.checkpoints import edit_json, randomize
from tests.support.runners import prompt_scores
from tests.support.tokenizers import byte_level, write_tokenizer
from tests.workers.models.deepseek.checkpoints import LATENT, YARN, read_tensors, write_model, write_tensors

# Kimi K2's ramp begins and ends at the same frequency.
KIMI_ROPE = YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
KIMI = LATENT | {"first_k_dense_replace": 1, "rope_parameters": KIMI_ROPE}


def test_kimi_k2_matches_transformers(tmp_path):
    reference = write_model(tmp_path / "reference", "deepseek_v3", KIMI)
    folder = shutil.copytree(reference, tmp_path / "kimi")
    edit_json(folder / "config.json", model_type="kimi_k2")
    assert_matches_transformers(folder, reference=reference)


@pytest.mark.parametrize("names", ["published", "converted back", "transformers"])
def test_the_text_of_kimi_k25_matches_transformers(tmp_path, names):
    torch.manual_seed(0)
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    text = json.loads(json.dumps(KIMI | {"model_type": "kimi_k2"}))
    config = AutoConfig.for_model("kimi_k25", text_config=text, vision_config=vision, tie_word_embeddings=False)
    model = randomize(AutoModelForImageTextToText.from_config(config, experts_implementation="eager"))
    model.save_pretrained(tmp_path, save_original_format=names != "transformers")
    if names == "published":
        tensors = read_tensors(tmp_path).items()
        write_tensors(tmp_path, {name.replace("model.blocks.", "model.layers."): own for name, own in tensors})
        assert "language_model.model.layers.1.mlp.experts.0.up_proj.weight" in read_tensors(tmp_path)
    tokens = torch.tensor(PROMPT[:60])
    with torch.inference_mode():
        expected = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    assert (prompt_scores(write_tokenizer(tmp_path, byte_level()), PROMPT[:60]) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("kinds", [None, ["sparse", "dense", "sparse"]])
def test_glm_lite_matches_transformers(tmp_path, kinds):
    folder = write_model(tmp_path, "glm4_moe_lite", LATENT | {"mlp_layer_types": kinds})
    edit_json(folder / "config.json", mlp_layer_types=kinds)
    write_tensors(folder, read_tensors(folder) | {"model.layers.3.eh_proj.weight": torch.ones(96, 192)})
    assert_matches_transformers(folder)
