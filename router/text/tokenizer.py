"""Turning prompts into tokens, and tokens into bytes."""

import datetime
import inspect
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from moesaic.protos.contracts.checkpoint_files import TIKTOKEN_FILE, config_sections, read_json
from moesaic.protos.errors import CheckpointError, InvalidRequestError
from moesaic.protos.worker_pb2 import Vocabulary
from moesaic.router.text.chat_templates import fallback_template, taking_text
from moesaic.router.text.special_tokens import SpecialTokens, any_word
from moesaic.router.text.template_date import dated

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable Latin-1 bytes as themselves, and the others from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


class Tokenizer:
    """A checkpoint's tokenizer and chat template. Threads may share one, and encoding releases the GIL."""

    def __init__(self, folder: Path, own_template: str | None = None) -> None:
        """`own_template` is the text of a chat template, to use in place of the checkpoint's."""
        try:
            self._wrapper: Any = _load(folder)
            self._backend: tokenizers.Tokenizer = self._wrapper.backend_tokenizer
        except Exception as error:
            reason = " ".join(str(error).split())
            raise CheckpointError(f"cannot load the tokenizer in {folder}: {reason}") from None
        if self._backend.get_vocab_size(with_added_tokens=False) <= len(self._wrapper.all_special_ids):
            raise CheckpointError(f"{folder} has no tokenizer files")  # transformers makes up an empty one
        if _asks_for_bos(folder) and self._wrapper.bos_token_id not in (None, *self.encode("").ids):
            self._wrapper.add_bos_token = True
        self._backend.no_truncation()
        self._backend.no_padding()
        self._decoder = self._backend.decoder
        self._decoder_steps = _step_names(json.loads(self._decoder.__getstate__())) if self._decoder else set()
        added = self._backend.get_added_tokens_decoder()
        self._bytes = {token_id: b"" if token.special else token.content.encode() for token_id, token in added.items()}
        template = own_template or self._wrapper.chat_template or fallback_template(folder) or ""  # or several, by name
        if template and isinstance(template, str):
            self._wrapper.chat_template = template = taking_text(template)
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self.added_spelling = re.compile(any_word(self.added_ids))
        self.template: str = "".join(template.values()) if isinstance(template, dict) else template
        self.special = SpecialTokens(self._backend, self.template)
        self.eos_ids = frozenset(_eos_ids(folder, self._wrapper.eos_token_id))

    def encode(self, text: str, add_special_tokens: bool = True) -> tokenizers.Encoding:
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]

    def encode_chat(self, rendered: str) -> list[int]:
        if self.special.has_hidden(rendered):
            return self.special.encode(rendered)
        return list(self.encode(rendered, add_special_tokens=False).ids)

    def encode_inside(self, text: str) -> list[int]:
        """The tokens of a piece from the middle of a text. Some tokenizers would put a space before it."""
        tokens = self.encode(text, add_special_tokens=False).ids
        if b"".join(map(self.token_label, tokens)) == text.encode():
            return tokens
        lead = self.encode("\n", add_special_tokens=False).ids
        after_lead = self.encode("\n" + text, add_special_tokens=False).ids
        return after_lead[len(lead) :] if after_lead[: len(lead)] == lead else tokens

    def with_special_tokens(self, token_ids: Sequence[int]) -> list[int]:
        """The tokens between those that the tokenizer puts around every text."""
        sample = self._backend.encode("a")
        before = sum(1 for _ in itertools.takewhile(bool, sample.special_tokens_mask))
        after = sum(1 for _ in itertools.takewhile(bool, reversed(sample.special_tokens_mask)))
        return [*sample.ids[:before], *token_ids, *sample.ids[len(sample) - after :]]

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of the tokens, with special tokens spelt out."""
        return str(self._backend.decode_batch([list(token_ids)], skip_special_tokens=False)[0])

    def render(
        self,
        messages: list[Any],
        tools: list[Any],
        options: dict[str, Any],
        date: datetime.date | None = None,
        starts_answer: bool = True,
    ) -> str:
        """The conversation as text, with all the special tokens that it should have."""
        if not self.template:
            raise InvalidRequestError("this model has no chat template: send prompt or token_ids, not messages")
        render = self._wrapper.apply_chat_template
        if reserved := options.keys() & inspect.signature(render).parameters.keys() - {"documents"}:
            raise InvalidRequestError(f"'{min(reserved)}' cannot be set as a template option", "chat_template_kwargs")
        try:
            if date:
                options = options | dated(self._wrapper.get_chat_template(tools=tools or None), date)
            text: str = render(
                messages, tools=tools or None, tokenize=False, add_generation_prompt=starts_answer, **options
            )
            text.encode()  # JSON can spell half of a surrogate pair
        except Exception as error:
            reason = self.special.reveal(str(error))
            raise InvalidRequestError(f"the model's chat template refused the messages: {reason}", "messages") from None
        return text

    def vocabulary(self, model_vocab_size: int, eos_ids: Iterable[int]) -> Vocabulary:
        """What llguidance needs to know about the tokens, in the form that workers are sent."""
        size = max(model_vocab_size, self._backend.get_vocab_size())
        return Vocabulary(tokenizer_json=self._backend.to_str(), size=size, eos_ids=sorted(eos_ids))

    def token_label(self, token_id: int) -> bytes:
        """As `token_bytes`, but a special token is spelt out."""
        return self.token_bytes(token_id) or (self._backend.id_to_token(token_id) or "").encode()

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. A special token, or one past the vocabulary, adds nothing."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(self._backend.id_to_token(token_id) or "")
        return self._bytes[token_id]

    def _spell(self, token: str) -> bytes:
        if "ByteLevel" in self._decoder_steps and all(letter in _BYTE_OF for letter in token):
            return bytes(_BYTE_OF[letter] for letter in token)
        if "ByteFallback" in self._decoder_steps and (match := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(match[1])
        # It is decoded after another token, since decoders strip the leading space of a text's first token.
        text: str = self._decoder.decode(["a", token])[1:] if self._decoder and token else token
        return text.encode()


def template_fault(template: str) -> str:
    """Why a text cannot be a chat template, or "" if it can."""
    from transformers.utils.chat_template_utils import render_jinja_template

    if re.match(r'\s*\{\s*"', template):
        return "it is JSON, and must be the Jinja text alone"
    try:
        render_jinja_template([], chat_template=template)  # which compiles it, and has nothing to render
    except Exception as error:
        place = f"line {error.lineno}: " if hasattr(error, "lineno") else ""
        return place + " ".join(str(error).split())
    return "" if "messages" in template else "it does not use `messages`"


def _load(folder: Path) -> Any:
    """The checkpoint's tokenizer. Importing transformers takes seconds, and the router's ports should open first."""
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    from moesaic.router.text.tiktoken_file import load_tiktoken

    if (folder / TIKTOKEN_FILE).exists() and not (folder / "tokenizer.json").exists():
        return load_tiktoken(folder)
    # transformers fails on some configs of families that it does not know, and would learn nothing from them.
    sections = config_sections(folder)
    config = PreTrainedConfig() if sections and sections[0].get("model_type") not in CONFIG_MAPPING else None
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _step_names(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_step_names, decoder.get("decoders", ())))


def _asks_for_bos(folder: Path) -> bool:
    """Whether tokenizer_config.json asks for a BOS. DeepSeek says so only there, and transformers 5 ignores it."""
    path = folder / "tokenizer_config.json"
    return path.exists() and read_json(path).get("add_bos_token") is True


def _eos_ids(folder: Path, tokenizer_eos: int | None) -> Iterable[int]:
    """All of the model's end tokens. It names them in several places, each as one id or a list, and those disagree."""
    places = config_sections(folder)
    if (path := folder / "generation_config.json").exists():
        places.append(read_json(path))
    for entry in [tokenizer_eos, *(place.get("eos_token_id") for place in places)]:
        yield from (token for token in (entry if isinstance(entry, list) else [entry]) if isinstance(token, int))
