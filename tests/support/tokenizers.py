"""Two small tokenizers, one of each common kind, written as a checkpoint holds them."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

BOS, EOS = 0, 1
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
WORDS = ["ok\n", "Ne", "xt: more", "my ", "cat"]


def byte_level(words=WORDS):
    """One token for each byte, plus `words`. Adds no BOS."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [splitter.pre_tokenize_str(word)[0][0] for word in words]
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    return tokenizer


def sentencepiece():
    """Llama's kind: spaces as U+2581, a fall-back to bytes, and a BOS before every text."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁red", "▁green", "▁blue"]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True, ignore_merges=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def write_tokenizer(folder, tokenizer, template=TEMPLATE):
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in ("<s>", "</s>")])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | ({"chat_template": template} if template else {}))
    )
    return folder


def chat_tokenizer(style, marker_tokens=True):
    """As Qwen's, whose markers are ordinary added tokens, or as Granite's, whose marker is a special one."""
    tokenizer = byte_level()
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in ("<s>", "</s>")])
    if marker_tokens:
        tokenizer.add_tokens(["<think>", "</think>"] + ["<tool_call>", "</tool_call>"] * (style == "hermes"))
        tokenizer.add_special_tokens(["<|tool_call|>"] * (style == "granite"))
    return tokenizer


def write_chat_tokenizer(folder, style, marker_tokens=True, thinks=False):
    tools = "{% for t in tools or [] %}{{ t.function.name }} OPENER{% endfor %}"
    template = tools.replace("OPENER", "<|tool_call|>" if style == "granite" else "<tool_call>") + TEMPLATE
    if style == "hermes":
        calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
        template = template.replace("{{ m.content }}", "{{ m.content }}" + calls)
    if thinks:
        template += "{% if force %}<think>\n{% elif enable_thinking is false %}<think></think>{% endif %}"
    return write_tokenizer(folder, chat_tokenizer(style, marker_tokens), template)


def ids(*texts):
    return [token for text in texts for token in byte_level().encode(text).ids]
