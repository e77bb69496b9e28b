import json
import resource
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from moesaic.cluster.convert.options import Options
from moesaic.cluster.convert.quantize_checkpoint import convert
from moesaic.protos.errors import CheckpointError, ConfigError
from moesaic.workers.kernels.formats import Quantization
from moesaic.workers.models.checkpoint.read_tensors import read_tensor
from moesaic.workers.models.model import open_model
from moesaic.workers.quantization import parts, writer
from moesaic.workers.quantization.rounding import Inputs, round_calibrated
from tests.support.checkpoints import write_granite
from tests.support.clusters import bits, start_cluster, wait_for
from tests.support.compressed import QUANTIZABLE, decompress
from tests.support.runners import prompt_scores

TOKENS = list(range(5, 270, 3))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_granite(tmp_path_factory.mktemp("source"), **QUANTIZABLE)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def command(*arguments):
    return [sys.executable, "-m", "moesaic.cluster", "convert", *map(str, arguments)]


@pytest.mark.parametrize(("width", "most_error"), [(8, 0.02), (4, 0.2)])
def test_the_library_reads_the_output_as_we_do_and_it_is_close(source, tmp_path, monkeypatch, width, most_error):
    monkeypatch.setattr(writer, "_SHARD_BYTES", 200_000)
    convert(str(source), tmp_path / "out", Options(width, skip_layers="1", calibration_tokens=1024))
    formats = [layer.expert_format.gated for layer in open_model(tmp_path / "out").weights.moe_layers]
    assert [quantization and quantization.bits for quantization in formats] == [width, None, width]
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    scores = prompt_scores(tmp_path / "out", TOKENS)
    expected = prompt_scores(decompress(tmp_path / "out", tmp_path / "unpacked"), TOKENS)
    torch.testing.assert_close(scores, expected, rtol=0, atol=1e-4)
    assert 0 < (scores - prompt_scores(source, TOKENS)).abs().median() < most_error


def test_dense_covers_attention_and_a_tied_head_but_no_router_and_no_skipped_layer(source, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_SLICE_ELEMENTS", 192 * 100)
    convert(str(source), tmp_path / "out", Options(8, skip_layers="1", calibration_tokens=512, dense_bits=4))
    original, model = open_model(source), open_model(tmp_path / "out")
    assert original.spec.tied_embeddings
    assert not model.spec.tied_embeddings
    assert model.weights.head.quantization.name == "int4"
    forms = [layer.mixer.output.weights[0].quantization for layer in model.weights.layers]
    assert [form and form.name for form in forms] == ["int4", None, "int4"]
    assert not any(layer.gate.matrix.weights[0].quantization for layer in model.weights.moe_layers)
    assert torch.equal(*(read_tensor(own.weights.embedding, torch.float32) for own in (original, model)))


def test_the_first_quarter_of_the_layers_has_int8_dense_weights_in_place_of_int4(tmp_path):
    source = write_granite(tmp_path / "source", num_hidden_layers=4, **QUANTIZABLE)
    convert(str(source), tmp_path / "out", Options(4, calibration_tokens=512, dense_bits=4))
    layers = open_model(tmp_path / "out").weights.layers
    assert [layer.mixer.output.weights[0].quantization.bits for layer in layers] == [8, 4, 4, 4]
    assert {layer.feed_forward.expert_format.gated.bits for layer in layers} == {4}


def test_quantized_weights_give_the_same_bits_on_any_topology_and_tier(source, tmp_path, cache_home):
    convert(str(source), tmp_path / "out", Options(4, skip_layers="0", calibration_tokens=256, dense_bits=4))
    requests = [(TOKENS[:length], {"max_tokens": 6, "seed": 1, "logprobs": 2}) for length in (1, 9, 80)]
    with start_cluster(tmp_path / "out", {"dtype": "bfloat16"}) as cluster:
        alone = [bits(cluster.client.generate(prompt, **options)) for prompt, options in requests]
    with start_cluster(
        tmp_path / "out", {"dtype": "bfloat16", "experts.workers": 2, "experts.dram": 400_000}
    ) as cluster:
        assert list(map(bits, cluster.generate_all(requests))) == alone
        assert cluster.workers["expert-0"].measure().tiers["ssd"].hits
    with pytest.raises(ConfigError, match="already quantized"):
        convert(str(tmp_path / "out"), tmp_path / "again", Options(8))


def test_calibration_lowers_the_error_of_products():
    torch.manual_seed(0)
    weights, rows = torch.randn(2, 40, 64), torch.randn(2, 900, 64) @ (torch.randn(64, 64) * torch.rand(64, 1) ** 4)

    def error(moments):
        rounded = round_calibrated(weights, list(map(Inputs.of, moments)), Quantization(4, 32), torch.bfloat16)
        values = torch.stack([own.values() for own in rounded])
        return (rows @ (values - weights).mT).square().mean()

    assert (
        error(rows.mT @ rows) < 0.3 * error(torch.eye(64).repeat(2, 1, 1)) < 0.3 * error(torch.zeros(2, 64, 64)) * 1.01
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (Options(8, skip_layers="0,3"), "layers from 0 to 2, as in 0,2-3, and not '3'"),
        (Options(8, skip_layers="2-1"), "not '2-1'"),
        (Options(8, skip_layers="0, 1 - 2"), "leaves no layer"),
        (Options(8, group_size=96), "divides the experts' dimensions, 192 and 64, and 96 is not"),
        (Options(None), "mixed needs --target-size"),
        (Options(4, target_bytes=10**6), "--target-size is for --quantization mixed"),
        (Options(8, calibration="text", dense_bits=8), "int8 needs none"),
    ],
)
def test_bad_options_are_named_and_leave_nothing(source, tmp_path, options, cause):
    with pytest.raises(ConfigError, match=cause):
        convert(str(source), tmp_path / "out", options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("content", "cause"), [(b"short", "has 5 tokens"), (b"\x80\x81\x82 abc", "is not UTF-8")])
def test_a_calibration_text_that_is_of_no_use_is_named(source, tmp_path, content, cause):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ConfigError, match=f"text {cause}"):
        convert(str(source), tmp_path / "out", Options(4, calibration=tmp_path / "text"))


def test_nothing_is_overwritten_and_no_work_begins_without_room(source, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="already exists"):
        convert(str(source), source, Options(8))
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(ConfigError, match=r"not enough disk space: .* 1000 bytes free"):
        convert(str(source), tmp_path / "out", Options(8))


def test_a_write_that_fails_is_one_line_and_leaves_only_the_source(source, tmp_path):
    def limit():  # a full disk, as far as one can be had without root
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    before, arguments = contents(source), command(source, tmp_path / "out", "--quantization", "int8")
    result = subprocess.run(arguments, preexec_fn=limit, capture_output=True, text=True)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (
        1,
        f"error: cannot write {tmp_path}/out: File too large",
    )
    assert (list(tmp_path.iterdir()), contents(source)) == ([], before)


def test_a_killed_conversion_leaves_nothing_that_loads(source, tmp_path):
    arguments = command(source, tmp_path / "out", "--quantization", "int4", "--calibration-tokens", 200_000)
    with subprocess.Popen(arguments) as process:
        [tokenizer] = wait_for(lambda: list(tmp_path.glob("*/tokenizer.json")), timeout_s=120)
        process.send_signal(signal.SIGKILL)
    assert list(tmp_path.iterdir()) == [tokenizer.parent] != [tmp_path / "out"]
    with pytest.raises(CheckpointError):
        open_model(tokenizer.parent)


def test_the_output_names_its_format_version_and_follows_the_umask(source, tmp_path):
    convert(str(source), tmp_path / "out", Options(8))
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    described = config.pop("quantization_config")
    assert (described["moesaic_format_version"], described["moesaic_activations"]) == (1, "int8")
    assert config == json.loads((source / "config.json").read_text())
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1
