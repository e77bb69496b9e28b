"""Compares a model of DeepSeek's kind with transformers in float32, at the widths of a published config.json.

The model is cut to one layer of each kind, a few experts and a small vocabulary, and has random weights. Unlike that of
`real_widths`, the prompt is longer than any window and selection.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from bench.harness.bare_workers import new_job
from bench.harness.misses import exit_if_missed
from bench.harness.transformers_models import randomize
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.model import open_model
from tests.support.runners import assemble, scored_tokens

TARGET, VOCABULARY, EXPERTS, ANSWER_TOKENS, CHUNK_TOKENS = 1e-4, 512, 4, 8, 256
_PAST_SELECTION = 124  # tokens. The answer then ends a group of 128.
_FOR_EACH_LAYER = ("layer_types", "mlp_layer_types", "indexer_types", "compress_ratios")


def cut_down(folder: Path) -> dict[str, Any]:
    values = ModelConfig.read(folder).values
    kinds = values.get("compress_ratios") or values.get("indexer_types") or [None]
    kept = {key: list(dict.fromkeys(kinds)) for key in _FOR_EACH_LAYER if values.get(key) == kinds}
    dropped = *_FOR_EACH_LAYER, "quantization_config", "auto_map", "text_config", "vision_config", "num_experts"
    values = {key: value for key, value in values.items() if key not in dropped and not key.endswith("token_id")} | kept
    values |= {"num_hidden_layers": len(set(kinds)), "first_k_dense_replace": 0, "num_hash_layers": 1}
    values |= {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    if values["model_type"].startswith("kimi"):  # its text model, which transformers knows by this name
        values["model_type"] = "deepseek_v3"
    return values | {"vocab_size": VOCABULARY}


def write_checkpoint(folder: Path, values: dict[str, Any]) -> None:
    config = AutoConfig.for_model(**json.loads(json.dumps(values)))
    model = randomize(cast(Any, AutoModelForCausalLM).from_config(config, dtype=torch.bfloat16))
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):
            table.copy_(torch.rand(VOCABULARY, EXPERTS).argsort(1)[:, : table.shape[1]])
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(values))  # with the published keys


def served_entries(folder: Path, prompt: list[int]) -> list[Any]:
    kernels = load_kernels("auto", torch.float32, torch.get_num_threads())
    job = new_job(prompt, max_tokens=ANSWER_TOKENS, logprobs=5, prompt_logprobs=5)
    return list(scored_tokens(assemble(open_model(folder), kernels), [job], CHUNK_TOKENS)[0])


@torch.inference_mode()
def reference_logprobs(folder: Path, tokens: list[int]) -> Tensor:
    """In chunks, since all the scores of so many heads would take several GB."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    cache = DynamicCache(config=model.config)
    chunks = torch.tensor([tokens]).tensor_split(list(range(CHUNK_TOKENS, len(tokens), CHUNK_TOKENS)), dim=1)
    return torch.cat([model(chunk, cache=cache, use_cache=True).logits[0] for chunk in chunks]).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="one that has the config.json")
    values = cut_down(parser.parse_args().folder)
    torch.manual_seed(0)
    selected_tokens = values.get("index_topk", 0) * (4 if "compress_ratios" in values else 1)
    prompt = torch.randint(VOCABULARY, (selected_tokens + _PAST_SELECTION,)).tolist()
    with tempfile.TemporaryDirectory() as name:
        write_checkpoint(Path(name), values)
        entries = served_entries(Path(name), prompt)
        expected = reference_logprobs(Path(name), [prompt[0], *(entry.token_id for entry in entries[:-1])])
    differences = [
        max(abs(own.logprob - row[own.token_id].item()) for own in (entry, *entry.top))
        for entry, row in zip(entries, expected, strict=True)
    ]
    above = [position for position, difference in enumerate(differences) if difference >= TARGET]
    print(f"Over {len(entries)} positions, the largest difference in a log-probability is {max(differences):.1e}.")
    exit_if_missed([f"{TARGET} at positions {above}"] if above else [])


if __name__ == "__main__":
    main()
