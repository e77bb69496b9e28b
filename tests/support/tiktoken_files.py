"""A small tokenizer in the form in which Kimi's is published."""

import base64
import collections
import functools
import itertools
import json

from moesaic.router.chat_formats.kimi import KimiFormat

SAMPLE = (
    "Hello世界, it's camelCase and HTTPServer'S. WE'LL pay 1234567.89 €!!\r\n\n  \tdef f(x):\n    return x  \n"
    "漢字かなカナ한글abc中文ABC Привет, мир! e\u0301te\u0301 مرحبا ٣٤٥ 🙂🙂\u00a0\u3000end   "
)
_SPECIAL = ["[BOS]", "[EOS]", "<|im_end|>"]


@functools.cache
def ranks():
    """Merges that were learned from the sample without splitting it, so a wrong split gives other tokens."""
    learned = {bytes([byte]): byte for byte in range(256)}
    texts = [[bytes([byte]) for byte in SAMPLE[start : start + 5].encode()] for start in range(len(SAMPLE))]
    while pairs := collections.Counter(pair for text in texts for pair in itertools.pairwise(text)):
        [(best, _)] = pairs.most_common(1)
        learned.setdefault(b"".join(best), len(learned))
        for text in texts:
            for index in range(len(text)):
                if tuple(text[index : index + 2]) == best:
                    text[index : index + 2] = [b"".join(best)]
    return learned


def named_ids():
    """As Kimi's, they leave gaps."""
    return {name: len(ranks()) + 2 * index for index, name in enumerate([*_SPECIAL, *KimiFormat.marker_texts])}


def added_ids():
    names = {token_id: name for name, token_id in named_ids().items()}
    ids = range(len(ranks()), len(ranks()) + 256)
    return {names.get(token_id, f"<|reserved_token_{token_id}|>"): token_id for token_id in ids}


def write_tiktoken(folder, template="{{ messages[0].content }}"):
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks().items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "chat_template.jinja").write_text(template)
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('code from the checkpoint was run')")
    named = {token_id: {"content": name, "special": name in _SPECIAL} for name, token_id in named_ids().items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    config["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": named}))
    if not (folder / "config.json").exists():
        text_config = {"model_type": "kimi_k2", "eos_token_id": named_ids()["<|im_end|>"]}
        (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text_config}))
    return folder
