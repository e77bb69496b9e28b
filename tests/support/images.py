"""Tiny checkpoints that take images, pictures to send them, and transformers as the reference."""

import base64
import functools
import io
import json

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.checkpoints import edit_json, randomize
from tests.support.hybrid_families import write_hybrid
from tests.support.lasting_folders import lasting_folder
from tests.support.tokenizers import byte_level, write_tokenizer

FAMILIES = ["qwen3_vl_moe", "qwen3_5_moe", "idefics3"]
PLACEHOLDER = "<|image_pad|>"
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "logprobs": 3, "seed": 5, "repetition_penalty": 1.2}

# As in Qwen's own, a system message shows only its text.
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif m.role != 'system' %}IMAGE{% endif %}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
_GRID = {"patch_size": 2, "merge_size": 2, "temporal_patch_size": 2, "image_mean": [0.4, 0.5, 0.6]}
_GRID |= {"size": {"shortest_edge": 64, "longest_edge": 2048}, "image_processor_type": "Qwen2VLImageProcessorFast"}
_TILES = {"size": {"longest_edge": 24}, "max_image_size": {"longest_edge": 12}}
_TILES |= {"image_processor_type": "Idefics3ImageProcessor", "processor_class": "Idefics3Processor"}
_LLAMA = {"model_type": "llama", "vocab_size": 271, "hidden_size": 72, "intermediate_size": 64, "pad_token_id": None}
_LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2, "eos_token_id": 1}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def _write_tokenizer(folder, tokens, written):
    """The first of the special `tokens` is the placeholder, and the template has `written` for an image."""
    tokenizer = byte_level()
    tokenizer.add_special_tokens(tokens)
    write_tokenizer(folder, tokenizer, _TEMPLATE.replace("IMAGE", written))
    edit_json(folder / "config.json", image_token_id=tokenizer.token_to_id(tokens[0]))
    return folder


def add_qwen_processor(folder):
    (folder / "preprocessor_config.json").write_text(json.dumps(_GRID))
    tokens = [PLACEHOLDER, "<|vision_start|>", "<|vision_end|>"]
    return _write_tokenizer(folder, tokens, f"<|vision_start|>{PLACEHOLDER}<|vision_end|>")


def write_vision(folder, family, **changes):
    if family == "qwen3_vl_moe":
        rope = {"rope_type": "default", "rope_theta": 700.0, "mrope_interleaved": True, "mrope_section": [7, 3, 2]}
        tower = {"depth": 3, "deepstack_visual_indexes": [0, 1]}
        return add_qwen_processor(write_hybrid(folder, family, tower=tower, rope_parameters=rope, **changes))
    if family == "qwen3_5_moe":
        return add_qwen_processor(write_hybrid(folder, family, **changes))
    torch.manual_seed(0)
    tower = _SIGLIP | {"image_size": 12, "patch_size": 2}
    config = AutoConfig.for_model(family, text_config=_LLAMA | changes, vision_config=tower, pad_token_id=None)
    randomize(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_TILES))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 9}))
    tokens = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<row_1_col_1>"]
    return _write_tokenizer(folder, tokens, "<image>")


@functools.cache
def vision_model(family="qwen3_vl_moe"):
    """A folder that all tests share. Do not change it."""
    return write_vision(lasting_folder(family), family)


def noise(seed, width=28, height=20):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def file_of(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def as_base64(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{as_base64(data)}"


def turn(*pieces, role="user"):
    """A message of texts, pictures and files, as /v1/chat/completions and the Python client take it."""

    def part(piece):
        if isinstance(piece, str):
            return {"type": "text", "text": piece}
        data = piece if isinstance(piece, bytes) else file_of(piece)
        return {"type": "image_url", "image_url": {"url": data_url(data)}}

    return {"role": role, "content": list(map(part, pieces))}


def chats():
    """Wide, tall and repeated images, at the start, in the middle and at the end of messages."""
    wide, tall, small = noise(1, 44, 20), noise(2, 17, 39), noise(3, 3, 3)
    return [
        [turn(wide, "What is this?")],
        [turn("Compare ", tall, " with 猫 ", wide, small, " and again ", tall)],
        [turn(wide, "What is this?"), turn("A cat.", role="assistant"), turn("And this?", noise(4, 90, 70))],
        [turn("Only text, and quite a few tokens of it.")],
    ]


def reference(folder, messages, output, **processor_options):
    """transformers' own prompt for the chat, and its float32 log-probabilities for that and the output."""
    urls = [part["image_url"]["url"] for own in messages for part in own["content"] if "image_url" in part]
    pictures = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
    messages = [
        own | {"content": [{"type": "image"} if "image_url" in part else part for part in own["content"]]}
        for own in messages
    ]
    config = AutoConfig.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = {}
    if config.model_type == "idefics3":
        processor = AutoProcessor.from_pretrained(folder)
        inputs = dict(processor(text=text, images=pictures or None, return_tensors="pt", **processor_options))
        prompt = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask")
    else:  # Qwen's whole processor cannot be built without torchvision, which its videos need
        if pictures:
            inputs = dict(Qwen2VLImageProcessorPil.from_pretrained(folder)(images=pictures, return_tensors="pt"))
        counts = [int(grid.prod()) // 4 for grid in inputs.get("image_grid_thw", ())]
        pieces = zip(text.split(PLACEHOLDER), [*counts, 0], strict=True)
        prompt = tokenizer.encode("".join(piece + PLACEHOLDER * count for piece, count in pieces))
        is_image = [token == config.image_token_id for token in prompt] + [False] * len(output)
        inputs["mm_token_type_ids"] = torch.tensor([is_image]).int()
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    with torch.inference_mode():
        return prompt, model(torch.tensor([[*prompt, *output]]), **inputs).logits[0].log_softmax(-1)


def largest_difference(client, folder, messages, tokens=12, **processor_options):
    """From transformers, in the log-probabilities of the prompt and of an answer. The prompts must be equal."""
    no_placeholder = {AutoConfig.from_pretrained(folder).image_token_id: -100}  # which transformers could not score
    options = OPTIONS | {"max_tokens": tokens}
    reply = client.generate(messages, **options, prompt_logprobs=3, return_token_ids=True, logit_bias=no_placeholder)
    prompt, expected = reference(folder, messages, reply.token_ids, **processor_options)
    assert list(reply.prompt_token_ids) == prompt
    pairs = zip([*reply.prompt_logprobs[1:], *reply.logprobs], expected[:-1], strict=True)
    return max(abs(own.logprob - row[own.token_id].item()) for entry, row in pairs for own in (entry, *entry.top))


def encoded_images(cluster):
    return sum(own.measure().encoder.images for name, own in cluster.workers.items() if name.startswith("encoder"))
