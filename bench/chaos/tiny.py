"""A model that takes no time to run, but has a real one's layers, experts, vocabulary and chat template.

So its description, which the controller and Ray pass around, is as large as the real one's.
"""

from pathlib import Path

from moesaic.cluster.config.schema import DEFAULT_MODEL


def write_tiny_granite(folder: Path, **changes: int) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    widths = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(DEFAULT_MODEL, **widths | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)  # type: ignore[no-untyped-call]
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
    return folder
