"""The router counts an image's tokens from its size alone, and must agree with the processor that sees its pixels."""

import random

import pytest
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from moesaic.protos.contracts.settings import ChatSettings, DeploymentSettings
from moesaic.router.images.placeholders import placeholders_for
from moesaic.router.messages.build_request import build_request
from moesaic.router.prompts.builder import PromptBuilder
from moesaic.workers.models.model import open_model
from moesaic.workers.models.vision import image_settings
from tests.support.images import PLACEHOLDER, noise, turn, vision_model

_rng = random.Random(0)
SIZES = [(1, 1), (200, 1), (1, 200), (12, 12), *((_rng.randrange(1, 99), _rng.randrange(1, 99)) for _ in range(60))]


@pytest.mark.parametrize("most_tokens", [30, 4096])
def test_a_grid_has_the_processor_s_rows_and_columns(most_tokens):
    settings = image_settings(open_model(vision_model()), most_tokens)
    processor, placeholders = Qwen2VLImageProcessorPil(**settings.processor), placeholders_for(settings, "")
    for size in SIZES:
        [(_, rows, columns)] = processor(images=[Image.new("RGB", size)])["image_grid_thw"]
        assert placeholders(*size)[1:] == (1, rows * columns // 4, columns // 2)
    assert 0.7 * min(most_tokens, 128) < placeholders(900, 700).run_tokens <= most_tokens


@pytest.mark.parametrize("most_tokens", [1, 44, 45])
def test_an_image_has_the_processor_s_tiles(most_tokens):
    settings = image_settings(open_model(vision_model("idefics3")), most_tokens)
    processor, placeholders = Idefics3ImageProcessorPil(**settings.processor), placeholders_for(settings, "")
    for size in SIZES:
        assert placeholders(*size).runs == len(processor(images=[Image.new("RGB", size)])["pixel_values"][0])
    assert placeholders(50, 50).runs == (5 if most_tokens == 45 else 1)


def test_where_special_tokens_may_be_typed_a_typed_placeholder_is_still_no_image():
    images = image_settings(open_model(vision_model()), 4096)
    settings = DeploymentSettings("a", "a", vision_model(), 271, 512, chat=ChatSettings("control"), images=images)
    request = build_request([turn(PLACEHOLDER * 2, noise(1), PLACEHOLDER, noise(2))], {})
    [prompt] = PromptBuilder(settings).prepare([request.SerializeToString()], "", 512)
    assert [list(image.run_starts) for image in prompt.images] == [[10], [48]]
    assert prompt.tokens.count(images.token_id) == 3 + 2 * 35
