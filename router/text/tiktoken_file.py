"""Loading Kimi's tokenizer from `tiktoken.model`, without the Python class that comes with the checkpoint."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from moesaic.protos.contracts.checkpoint_files import TIKTOKEN_FILE, read_json, refuse_lfs_pointer

# The file has only the ordinary tokens. The checkpoint's class adds the rule that splits a text, and these tokens.
_CLASS = "TikTokenTokenizer"
_RESERVED_TOKENS = 256
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    r"[\p{Han}]+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


class _Converter(TikTokenConverter):
    """Reads the file itself. tiktoken's reader keeps a copy by the file's path, and would miss a change to it."""

    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        path = Path(tiktoken_url)
        content = path.read_bytes()
        refuse_lfs_pointer(path, content)
        try:
            lines = [line.split() for line in content.splitlines() if line]
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        except ValueError:
            raise ValueError(f"each line of {path.name} must be a token in base64 and its id") from None
        if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
            raise ValueError(f"{path.name} lacks some of its tokens")
        return ranks


def load_tiktoken(folder: Path) -> Any:
    """A tokenizer of transformers that gives the ids that the checkpoint's own class would give."""
    config = read_json(folder / "tokenizer_config.json")
    if config.get("tokenizer_class") != _CLASS:
        raise ValueError(
            f"{TIKTOKEN_FILE} is supported only with Kimi's tokenizer_class, {_CLASS}, and tokenizer_config.json has"
            f" {config.get('tokenizer_class')!r}"
        )
    backend = _Converter(str(folder / TIKTOKEN_FILE), "|".join(_PIECES)).converted()  # type: ignore[no-untyped-call]
    added = _added_tokens(config.get("added_tokens_decoder") or {}, backend.get_vocab_size())
    backend.add_tokens(added)
    ends = {name: _spelling(config.get(name)) for name in ("bos_token", "eos_token")}
    template_file = folder / "chat_template.jinja"
    template = template_file.read_text(encoding="utf-8") if template_file.exists() else config.get("chat_template")
    return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=backend, chat_template=template, clean_up_tokenization_spaces=False, **ends
    )


def _added_tokens(named: dict[str, Any], first_id: int) -> list[AddedToken]:
    """The tokens that follow the ordinary ones. A file that is cut short shows in that the first has no name."""
    if str(first_id) not in named:
        raise ValueError(
            f"{TIKTOKEN_FILE} has {first_id} tokens, so tokenizer_config.json must name the tokens from {first_id} on"
        )
    ids = range(first_id, first_id + _RESERVED_TOKENS)
    entries = [named.get(str(token_id)) or {"content": f"<|reserved_token_{token_id}|>"} for token_id in ids]
    return [AddedToken(entry["content"], normalized=False, special=entry.get("special", True)) for entry in entries]


def _spelling(token: Any) -> str | None:
    return token.get("content") if isinstance(token, dict) else token
