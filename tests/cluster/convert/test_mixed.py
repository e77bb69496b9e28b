import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from moesaic.cluster.cli import app
from moesaic.cluster.convert.options import Options
from moesaic.cluster.convert.quantize_checkpoint import convert
from moesaic.protos.errors import ConfigError
from moesaic.workers.models.model import foretell_weights, open_model
from moesaic.workers.quantization.choice import Upgrade, choose_upgrades
from moesaic.workers.weight_sizes import WeightSizes
from tests.support.checkpoints import write_granite
from tests.support.compressed import QUANTIZABLE, decompress, load_tensors, save_copy
from tests.support.runners import prompt_scores

TOKENS = list(range(5, 270, 3))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The experts of layers 0 and 2 have little effect."""
    plain = write_granite(tmp_path_factory.mktemp("plain"), **QUANTIZABLE)
    tensors = load_tensors(plain)
    for layer in (0, 2):
        tensors[f"model.layers.{layer}.block_sparse_moe.output_linear.weight"] /= 10
    return save_copy(plain, tmp_path_factory.mktemp("source") / "model", tensors, None)


def reachable(source, folder, **options):
    with pytest.raises(ConfigError, match="--target-size 1000 bytes cannot be reached") as refusal:
        convert(str(source), folder / "out", Options(None, target_bytes=1000, **options))
    return map(int, re.search(r"\((\d+) to (\d+) bytes\)", str(refusal.value)).groups())


def size_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@given(st.lists(st.builds(Upgrade, st.integers(0, 9), st.integers(0, 20)), max_size=7), st.integers(0, 30))
def test_no_choice_that_fits_avoids_more_loss(upgrades, spare_bytes):
    sets = (own for count in range(len(upgrades) + 1) for own in itertools.combinations(upgrades, count))
    best = max(sum(loss for _, loss in own) for own in sets if sum(size for size, _ in own) <= spare_bytes)
    chosen = [upgrades[index] for index in choose_upgrades(upgrades, spare_bytes)]
    assert sum(own.extra_bytes for own in chosen) <= spare_bytes
    assert sum(own.avoided_loss for own in chosen) == best


def test_the_sensitive_layer_gets_the_bits_and_the_report_says_so(source, tmp_path):
    least, most = reachable(source, tmp_path, dense_bits=8)
    target = (least + most) // 2
    options = ["--quantization=mixed", f"--target-size={target}", "--dense=int8", "--calibration-tokens=1024"]
    result = CliRunner().invoke(app, ["convert", str(source), str(tmp_path / "out"), *options], catch_exceptions=False)
    model = open_model(tmp_path / "out")
    assert [layer.expert_format.gated.bits for layer in model.weights.moe_layers] == [4, 8, 4]
    assert size_bytes(tmp_path / "out") <= target
    assert re.match(r"layer 1 experts .* int8$", result.stdout.splitlines()[1])
    assert "int8 goes to 1 of 3 parts" in result.stdout


def test_without_dense_every_part_is_chosen_and_all_readers_agree(source, tmp_path, capsys):
    least, most = reachable(source, tmp_path)
    convert(str(source), tmp_path / "out", Options(None, calibration_tokens=1024, target_bytes=(least + most) // 2))
    report = capsys.readouterr().out
    assert all(part in report for part in ("layer 0 dense", "layer 2 experts", "head", "of 7 parts"))
    assert least < size_bytes(tmp_path / "out") <= (least + most) // 2
    model = open_model(tmp_path / "out")
    foretold = foretell_weights(tmp_path / "out", model.spec).weights
    assert WeightSizes.exact(model.spec, foretold, "float32") == WeightSizes.exact(model.spec, model.weights, "float32")
    expected = prompt_scores(decompress(tmp_path / "out", tmp_path / "unpacked"), TOKENS)
    assert (prompt_scores(tmp_path / "out", TOKENS) - expected).abs().max() < 1e-4


def test_both_ends_of_the_range_can_be_reached_and_nothing_beyond(source, tmp_path):
    least, most = reachable(source, tmp_path)
    for target in (least - 1, most + 1):
        with pytest.raises(ConfigError, match="cannot be reached"):
            convert(str(source), tmp_path / "out", Options(None, target_bytes=target))
    assert not list(tmp_path.iterdir())
    for name, target in (("int4", least), ("int8", most)):
        convert(str(source), tmp_path / name, Options(None, calibration_tokens=256, target_bytes=target))
        assert open_model(tmp_path / name).format_name == name


def test_a_size_that_is_none_is_named(source, tmp_path):
    arguments = ["convert", str(source), str(tmp_path / "out"), "--quantization=mixed", "--target-size=small"]
    assert "takes a size, as in 20GiB, and not 'small'" in str(CliRunner().invoke(app, arguments).exception)
