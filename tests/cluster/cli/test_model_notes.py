"""What the start says of a checkpoint, and checkpoints in less usual forms."""

import io
import json
import tomllib
from pathlib import Path

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file

from bench.harness.bare_workers import attention_settings
from bench.serving import Serving
from moesaic.cluster.cli.reports.model_notes import notes_on, notes_on_cache
from moesaic.workers.models.layers.cache_spec import CacheLayout, CacheSpec, StateSpec
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import write_granite
from tests.support.clusters import start_cluster
from tests.support.families import write_family


def store_head(folder, change):
    """A copy of the embeddings, but for one element of its last row."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    head = tensors["model.embed_tokens.weight"].clone()
    head[-1, -1] += change
    save_file(tensors | {"lm_head.weight": head}, folder / "model.safetensors")
    return folder


@pytest.mark.slow
def test_the_start_warns_of_float16_of_an_untied_head_and_of_heads_that_cannot_be_split(tmp_path):
    folder = store_head(write_granite(tmp_path, torch.float16), 1)
    settings = {"experts.workers": 0, "attention.split": 2, "attention.kv_dtype": "int8"}
    with Serving(str(folder), settings=settings) as serving:
        output = serving.wait_until_ready().output
    assert "float16, which runs as float32" in output
    assert "stores a head of its own" in output
    assert "attention.split shares only prompts here" in output


def test_there_is_no_note_on_a_chosen_dtype_or_a_copy_of_the_embeddings(tmp_path):
    folder = store_head(write_granite(tmp_path, torch.float16, vocab_size=600), 0)
    assert notes_on(open_model(folder), "float32") == []
    [note] = notes_on(open_model(folder), "auto")
    assert "float16" in note
    [note] = notes_on(open_model(store_head(folder, 1)), "bfloat16")
    assert "lm_head.weight" in note


@pytest.mark.parametrize("tokenizer_config", [{"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}, None])
def test_a_folder_whose_only_vocabulary_is_a_sentencepiece_model_serves(tmp_path, tokenizer_config):
    folder = write_family(tmp_path, "mixtral", vocab_size=300, bos_token_id=1, eos_token_id=2)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the red fox and the green frog", "a blue bird sings in the rain"] * 9),
        model_writer=trained,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    if tokenizer_config:
        (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    reference = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    prompt = "the green bird sings 猫"
    options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    with start_cluster(folder) as cluster:
        assert cluster.client.tokenize(prompt) == reference.encode(prompt, add_bos=bool(tokenizer_config))
        assert cluster.client.detokenize(reference.encode(prompt)) == prompt
        assert len(cluster.client.generate(prompt, **options).token_ids) == 6


def test_an_install_brings_what_reads_a_sentencepiece_model():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert {"sentencepiece", "protobuf"} <= {requirement.partition(">")[0] for requirement in project["dependencies"]}


def test_a_cache_that_allows_less_than_the_settings_is_noted():
    layout, settings = CacheLayout.of([[CacheSpec((32,))], [StateSpec((1024,))]]), attention_settings()
    [note] = notes_on_cache(layout, "bfloat16", settings, 65 << 10)
    assert "a context of about 464 tokens and for the recurrent states of about 4 sequences at once" in note
    assert not notes_on_cache(layout, "bfloat16", settings, 1 << 20)
