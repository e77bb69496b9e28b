"""The real Granite, with its experts quantized to NVFP4."""

import pytest

from bench.harness.nvfp4 import write_nvfp4_experts
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.router.text.tokenizer import Tokenizer
from moesaic.workers.models.model import open_model
from moesaic.workers.weight_sizes import WeightSizes
from tests.support.runners import prompt_scores

pytestmark = pytest.mark.slow

TEXT = (
    "The capital of France is Paris, and the capital of Germany is Berlin. Water freezes at zero degrees Celsius, and"
    " boils at one hundred degrees. The days of the week are Monday, Tuesday, Wednesday, Thursday and Friday."
)


def test_it_predicts_text_nearly_as_well_in_under_a_third_of_the_memory(tmp_path):
    original = fetch_model("ibm-granite/granite-3.1-1b-a400m-instruct")
    folder = write_nvfp4_experts(original.folder, tmp_path / "nvfp4")
    sizes = [WeightSizes.exact(own.spec, own.weights, "bfloat16") for own in (original, open_model(folder))]
    assert sizes[1].all_experts_bytes / sizes[0].all_experts_bytes == pytest.approx(4.5 / 16, rel=0.01)
    tokens = Tokenizer(folder).encode(TEXT).ids
    before, after = (prompt_scores(own, tokens) for own in (original.folder, folder))
    print(f"mean log-probability: {before.mean():.3f} in bfloat16, and {after.mean():.3f} in NVFP4")
    assert 0 < (after - before).abs().mean() < 0.3
    assert after.mean() > before.mean() - 0.15
