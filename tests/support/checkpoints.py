"""Tiny random checkpoints, and transformers as the reference for any checkpoint."""

import json
import os
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GraniteMoeConfig, GraniteMoeSharedConfig

from bench.harness.transformers_models import model_class
from bench.harness.transformers_models import randomize as randomize
from tests.support.tokenizers import BOS, EOS, byte_level, write_tokenizer

# No scale is its default, and no width fills a tile, or wrong arithmetic could pass.
TINY = {
    "vocab_size": 271,
    "hidden_size": 72,
    "intermediate_size": 43,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "default", "rope_theta": 700.0},
    "rms_norm_eps": 1e-2,
    "attention_bias": True,
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.6,
    "tie_word_embeddings": True,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def write_granite(folder, dtype=torch.float32, save_options=None, **changes):
    torch.manual_seed(0)
    kind = GraniteMoeSharedConfig if changes.get("shared_intermediate_size") else GraniteMoeConfig
    model = randomize(AutoModelForCausalLM.from_config(kind(**TINY | changes)))
    model.to(dtype).save_pretrained(folder, **save_options or {})
    return write_tokenizer(folder, byte_level())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reference_logprobs(folder, sequences, dtype=torch.float32):
    """For each sequence, transformers' [length, vocabulary] log-probabilities."""
    # Threads beyond this worker's share of the cores would spin against the other workers.
    torch.set_num_threads(max(os.cpu_count() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)), 1))
    model = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=dtype, experts_implementation="eager"
    )
    with torch.inference_mode():
        return [model(torch.tensor([tokens])).logits[0].float().log_softmax(-1) for tokens in sequences]


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    write_granite(Path(sys.argv[1]))
