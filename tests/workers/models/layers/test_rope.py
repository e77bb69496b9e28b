"""Every type of RoPE against transformers' own frequencies."""

from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.config.model_config import ModelConfig

DIM, POSITIONS, ORIGINAL = 16, 256, 64
FACTORS = {"short_factor": [1 + pair / 10 for pair in range(8)], "long_factor": [1.0 + pair for pair in range(8)]}
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": ORIGINAL}
TYPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": STRETCHED,
    "llama3": STRETCHED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "longrope": STRETCHED | FACTORS,
    "proportional": {"partial_rotary_factor": 0.25, "factor": 2.0},
}


def read(settings):
    values = {"max_position_embeddings": POSITIONS, "rope_theta": 700, "rope_scaling": settings}
    return ModelConfig(Path("config.json"), values).rope(DIM, theta=1)


@pytest.mark.parametrize("context", [ORIGINAL, POSITIONS])
@pytest.mark.parametrize("kind", ROPE_INIT_FUNCTIONS)
def test_the_table_is_that_of_a_sequence_that_fills_the_context(kind, context):
    settings = TYPES[kind] | {"rope_type": kind}
    parameters = settings | {"rope_theta": 700.0}
    config = LlamaConfig(head_dim=DIM, max_position_embeddings=POSITIONS, rope_parameters=parameters)
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, seq_len=context)
    angles = torch.arange(context)[:, None] * frequencies
    expected = amplitude * torch.cat([angles.cos(), angles.sin()], dim=1)
    torch.testing.assert_close(read(settings).table(context), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"type": "spiral"}, "the RoPE type .* is 'spiral', but must be one of default, dynamic"),
        ({"type": "linear"}, "factor .* is missing"),
        (TYPES["longrope"] | {"type": "longrope", "long_factor": [1]}, "long_factor .* must be 8 positive numbers"),
        (TYPES["llama3"] | {"type": "llama3", "high_freq_factor": 1}, "must be above low_freq_factor"),
    ],
)
def test_a_wrong_setting_is_named(settings, cause):
    with pytest.raises(CheckpointError, match=cause):
        read(settings)
