"""Which rounding of rows a checkpoint gets."""

import json

import pytest

from moesaic.protos.errors import CheckpointError, ConfigError
from moesaic.workers.models.checkpoint.schemes.activations import Activations
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import edit_json, write_granite
from tests.support.compressed import QUANTIZABLE, compress


def mark(folder, value):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=config | {"moesaic_activations": value})


def test_auto_rounds_rows_only_for_a_marked_checkpoint_on_a_cpu_and_not_in_float32(tmp_path):
    folder = compress(write_granite(tmp_path / "plain", **QUANTIZABLE), tmp_path / "int8", num_bits=8, group_size=32)
    unmarked = open_model(folder).activations
    assert [unmarked.choose(own, "cpu", "bfloat16") for own in ("auto", "int8")] == ["model", "int8"]
    mark(folder, "int8")
    marked = open_model(folder).activations
    assert [marked.choose(own, "cpu", "bfloat16") for own in ("auto", "model")] == ["int8", "model"]
    assert marked.choose("auto", "cuda", "bfloat16") == marked.choose("auto", "cpu", "float32") == "model"
    mark(folder, "int3")
    with pytest.raises(CheckpointError, match="moesaic_activations"):
        open_model(folder)


def test_int8_rows_are_refused_on_gpus():
    activations = Activations(takes_int8=True, prefers_int8=True)
    activations.check("auto", uses_gpus=True)
    activations.check("int8", uses_gpus=False)
    with pytest.raises(ConfigError, match="only CPU workers"):
        activations.check("int8", uses_gpus=True)
