"""A checkpoint's small files: reading them, and telling whether they are those that the cluster serves."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from moesaic.protos.errors import CheckpointError
from moesaic.protos.wording import counted

# The SHA-256 of each file that decides the model's answers, by its name in the model's folder.
Digests = Mapping[str, str]

TIKTOKEN_FILE = "tiktoken.model"

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
)
_OTHER_VOCABULARIES = ("*.model", "vocab.json", "vocab.txt", "merges.txt", "tekken.json")  # than tokenizer.json


def read_json(path: Path) -> dict[str, Any]:
    raw = _read(path)
    refuse_lfs_pointer(path, raw)
    try:
        content = json.loads(raw)
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content


def config_sections(folder: Path) -> list[dict[str, Any]]:
    """The parts of config.json that describe the language model: its top level, and any `text_config` in it."""
    path = folder / "config.json"
    config = read_json(path) if path.exists() else {}
    return [section for section in (config, config.get("text_config")) if isinstance(section, dict)]


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, and not the file itself: install git-lfs, and run `git lfs pull` there"
        )


def digest_small_files(folder: Path) -> dict[str, str]:
    """The digests of the configs, the tokenizer and the chat templates."""
    digests = {}
    for pattern in (*_SETTINGS, *_OTHER_VOCABULARIES):
        for path in filter(Path.is_file, folder.glob(pattern)):
            if path.name.startswith(".") or path.suffix not in (".json", ".jinja", ".model", ".txt"):
                continue  # an editor's backup, say
            content = _read(path)
            if pattern in _SETTINGS or not (folder / "tokenizer.json").exists():
                refuse_lfs_pointer(path, content)
            digests[str(path.relative_to(folder))] = hashlib.sha256(content).hexdigest()
    return digests


def check_digests(folder: Path, found: Digests, served: Digests) -> None:
    """Raise an error that names the files in which `folder` differs from the checkpoint that the cluster serves."""
    differences = [
        f"{name} {'is missing' if name not in found else 'has changed' if name in served else 'was added'}"
        for name in sorted({*found, *served})
        if found.get(name) != served.get(name)
    ]
    if differences:
        more = f", and {counted(len(differences) - 3, 'more difference')}" if len(differences) > 3 else ""
        raise CheckpointError(
            f"{folder} is not the checkpoint that the cluster serves: {', '.join(differences[:3])}{more}."
            " Put the old files back, and deploy the new ones from another folder"
        )


@contextlib.contextmanager
def unchanged_small_files(folder: Path, served: Digests | None) -> Iterator[None]:
    """Check the small files before a block that reads them, and again after it, in case one changed meanwhile."""
    if served:
        check_digests(folder, digest_small_files(folder), served)
    yield
    if served:
        check_digests(folder, digest_small_files(folder), served)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
