"""The prediction layer gives the logits that transformers gives."""

import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.modeling_layers import MtpModel

from bench.harness.transformers_models import model_class
from moesaic.workers.attention.speculation.model_drafters import PredictionDrafter
from tests.support.clusters import start_cluster
from tests.support.prediction_layers import write_predicting

PROMPT = random.Random(0).choices(range(271), k=50)


def load(folder):
    return model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, experts_implementation="eager")


def with_mtp_model(main, folder, donor):
    main._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3\..*"]  # it knows only the published depths
    layer = MtpModel.from_pretrained(main)

    def predict(rows, tokens):
        return layer.forward_layer(0, rows, torch.arange(tokens.shape[1])[None] + 1, None, input_ids=tokens)

    return predict


def with_a_plain_layer(main, folder, donor):
    """transformers has no prediction layer for these families. This is the one in their makers' serving code."""
    tensors = load_file(folder / "model.safetensors")
    is_qwen = "mtp.fc.weight" in tensors
    prefix = "mtp." if is_qwen else "model.layers.3."
    modules = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc") if is_qwen else ("enorm", "hnorm", "eh_proj")
    *norms, joining = (tensors[f"{prefix}{module}.weight"] for module in modules)
    layer = load(donor).get_decoder()

    def predict(rows, tokens):
        parts = zip((main.get_input_embeddings()(tokens), rows), norms, strict=True)
        normed = [torch.rms_norm(own, own.shape[-1:], weight + (1 if is_qwen else 0), 1e-2) for own, weight in parts]
        return layer(inputs_embeds=torch.cat(normed, dim=2) @ joining.T).last_hidden_state

    return predict


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("deepseek_v3", with_mtp_model),
        ("glm4_moe", with_mtp_model),
        ("deepseek_v32", with_a_plain_layer),
        ("qwen3_5_moe", with_a_plain_layer),
        ("qwen3_next", with_a_plain_layer),
    ],
)
@torch.no_grad()
def test_each_drafted_tokens_logits_match(tmp_path, monkeypatch, name, reference):
    folder, donor = write_predicting(tmp_path, name)
    seen, sample = [], PredictionDrafter._sample

    def watched(drafter, rows, drafts):
        [(sequence, tokens)] = drafts.items()
        seen.append((list(sequence.tokens(0, sequence.length)), list(tokens), drafter._decoder.logits(rows)[0]))
        return sample(drafter, rows, drafts)

    monkeypatch.setattr(PredictionDrafter, "_sample", watched)
    settings = {"speculation.method": "mtp", "speculation.tokens": 2, "attention.max_batch_tokens": 24}
    with start_cluster(folder, settings) as cluster:
        for _ in range(2):  # the second time from the prefix cache
            options = {"max_tokens": 8, "seed": 1, "temperature": 5, "logit_bias": {5: 60, 6: 60}}
            cluster.client.generate(PROMPT, **options)
        assert cluster.workers["attention-0"].measure().speculation.accepted_tokens

    main = load(folder)
    predict = reference(main, folder, donor)
    assert any(draft for _, draft, _ in seen)
    for tokens, draft, logits in seen:
        rows = main.get_decoder()(torch.tensor([tokens[:-1]])).last_hidden_state
        result = predict(rows, torch.tensor([tokens[1:]]))
        if draft:
            result = predict(torch.cat([rows, result[:, -1:]], dim=1), torch.tensor([tokens[1:] + draft]))
        torch.testing.assert_close(logits, main.lm_head(result[0, -1]), rtol=0, atol=1e-4)
