"""Tiny checkpoints with a whole prediction layer, under the names that their makers publish."""

import re

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json
from tests.support.families import write_family
from tests.support.hybrid_families import write_hybrid
from tests.workers.models.deepseek.checkpoints import write_sparse

WIDTH = 96
_ONE_ATTENDING = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
_ONE_ROUTED = {"num_hidden_layers": 1, "first_k_dense_replace": 0}


def write_predicting(folder, name, depth=3):
    """Returns the checkpoint, and a model of one layer whose layer and final norm are the prediction layer's."""
    if name.startswith("qwen"):
        main, donor = write_hybrid(folder / "main", name), write_hybrid(folder / "donor", name, **_ONE_ATTENDING)
        layer, around = "mtp.layers.0.", "mtp."
        norm, *inputs = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"
    else:
        write = write_sparse if name == "deepseek_v32" else write_family
        main = write(folder / "main", name, **_ONE_ROUTED if depth == 1 else {})
        donor = write(folder / "donor", name, **_ONE_ROUTED)
        edit_json(main / "config.json", num_nextn_predict_layers=1)
        layer = around = f"model.layers.{depth}."
        norm, *inputs = "shared_head.norm", "enorm", "hnorm", "eh_proj"
    tensors = {key: own.clone() for key, own in load_file(main / "model.safetensors").items() if not own.isnan().any()}
    for key, own in load_file(donor / "model.safetensors").items():
        if inside := re.fullmatch(r"model\.(language_model\.)?layers\.0\.(.*)", key):
            tensors[layer + inside[2]] = own.clone()
        elif re.fullmatch(r"model\.(language_model\.)?norm\.weight", key):
            tensors[f"{around}{norm}.weight"] = own.clone()
    shapes = (WIDTH,), (WIDTH,), (WIDTH, 2 * WIDTH)
    for module, shape in zip(inputs, shapes, strict=True):
        tensors[f"{around}{module}.weight"] = torch.randn(shape) * (0.1 if len(shape) == 2 else 0.5)
    save_file(tensors, main / "model.safetensors", {"format": "pt"})
    return main, donor
