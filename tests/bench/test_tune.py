"""Tuning, under Triton's interpreter and with made-up times."""

import json
import math

import pytest
import torch

from bench.gpu import tune
from bench.harness.random_weights import DEEPSEEK_V3_CONFIG
from moesaic.workers.kernels.formats import Quantization
from moesaic.workers.kernels.gpu.tiles import Attention, Product, TileTable
from tests.support.triton import HALF, triton_kernels

pytestmark = pytest.mark.slow


def test_it_finds_a_models_shapes_from_its_config_alone():
    shapes = tune.shapes_of(json.loads(DEEPSEEK_V3_CONFIG.read_text()), triton_kernels(HALF, "fp8"))
    fp8 = Quantization(8, 128, floats=True, shared=True)
    assert {
        Attention(512, 64, 2),
        Product(4096, 7168, 256, True, 1, fp8, True),
        Product(7168, 16384, 1, False, 1, fp8),
    } < {*shapes}


@pytest.mark.parametrize(
    "shape",
    [
        *(Product(64, 64, 3, True, 1, Quantization(8, 32, True), is_gated) for is_gated in (False, True)),
        Product(40, 64, 1, False, 2),
        Attention(16, 16, 2),
    ],
    ids=lambda shape: shape.name,
)
def test_it_writes_the_fastest_tile_that_changes_no_bit(monkeypatch, tmp_path, capsys, shape):
    """Each further stage is made faster, but the second one changes a bit."""
    kernels, steps_of = triton_kernels(HALF, "fp8"), tune.steps_of
    usual = kernels.tiles.tile(shape)

    def stages_of(own):
        return own.tiles.tuned.get(shape.name, usual).stages

    def spoiled(step):
        def run(own):
            result = step(own)
            assert shape in own.tiles.used
            return torch.nextafter(result, result + 1) if stages_of(own) == usual.stages + 2 else result

        return run

    monkeypatch.setattr(tune, "TOKENS", (1,))
    monkeypatch.setattr(tune, "steps_of", lambda *given: list(map(spoiled, steps_of(*given))))
    monkeypatch.setattr(tune, "seconds", lambda work, *_, **__: math.exp(-stages_of(*work.args)))
    monkeypatch.setattr(tune, "device_kernels", lambda dtype: kernels)
    monkeypatch.setattr(tune, "shapes_of", lambda config, kernels: [shape])
    monkeypatch.setattr(tune, "tiles_path", lambda dtype: tmp_path / "cache" / "gpu.json")
    monkeypatch.setenv("MOESAIC_CHECK_OUT", str(tmp_path))
    tune.main([])
    assert "changes bits, and is dropped" in capsys.readouterr().out
    for path in (tmp_path / "cache" / "gpu.json", tmp_path / "gpu.json"):
        assert TileTable.read(kernels.tiles.gpu, path).tile(shape) == usual._replace(stages=usual.stages + 1)
