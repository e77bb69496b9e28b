"""The number format in which a vision tower computes."""

import pytest
import torch

from moesaic.workers.encoder.towers import Tower
from moesaic.workers.models.model import open_model
from moesaic.workers.models.vision import image_settings
from tests.support.images import FAMILIES, noise, vision_model


def rows(family, dtype):
    model = open_model(vision_model(family))
    tower = Tower(model, image_settings(model, 4096), dtype, torch.get_num_threads(), lambda: None)
    return tower.encode(noise(0))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("has_instructions", [False, True])
def test_it_computes_in_bfloat16_only_on_a_processor_with_instructions_for_that(family, has_instructions, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_instructions)
    rounded = rows(family, torch.float32).bfloat16()
    own = rows(family, torch.bfloat16)

    assert own.dtype == torch.bfloat16
    assert torch.equal(own, rounded) != has_instructions
    assert (own - rounded).abs().max() < 0.1 * rounded.abs().max()
