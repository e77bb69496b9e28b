"""From a model's name to a checked folder, downloading it if need be."""

import contextlib
from pathlib import Path

from moesaic.cluster.paths import typed_path
from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint import INDEX, read_index
from moesaic.workers.models.model import Model, describe_model, open_model

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")


def fetch_model(name: str, revision: str | None = None) -> Model:
    """`name` is a folder or a Hugging Face id. A whole copy in the hub's cache is used with no network traffic.

    The result names a snapshot's folder, which pins the revision.
    """
    if folder := _own_folder(name):
        return open_model(folder)

    from huggingface_hub import snapshot_download

    with contextlib.suppress(CheckpointError, OSError, ValueError):
        return open_model(
            Path(snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=SMALL_FILES))
        )
    # The weights come last, so that a whole set of them means a whole model, and a refusal costs no download.
    snapshot = _download(name, revision, SMALL_FILES)
    describe_model(snapshot)
    if not any((snapshot / file).exists() for file in _TOKENIZERS):
        raise CheckpointError(f"{name} has no tokenizer that works without its own code: {', '.join(_TOKENIZERS)}")
    return open_model(_download_weights(name, snapshot))


def local_copy(name: str, folder: Path, weights: bool) -> Path:
    """This node's copy of the `folder` that `fetch_model(name)` gave on another. A download has the same revision."""
    is_from_hub = folder.parent.name == "snapshots" and folder.parents[1].name == f"models--{name.replace('/', '--')}"
    if not is_from_hub:
        if not folder.is_dir():
            raise CheckpointError(
                f"its node has no folder {folder}: a model's folder must be at one path on every node"
            )
        return folder
    with contextlib.suppress(CheckpointError):
        return open_model(folder).folder
    snapshot = _download(name, folder.name, SMALL_FILES)
    return _download_weights(name, snapshot) if weights else snapshot


def fetch_config(name: str, revision: str | None = None) -> Path:
    """A folder with the model's config.json. `name` may also be that file."""
    path = typed_path(name)
    if path.is_file() and path.name == "config.json":
        return path.parent
    if folder := _own_folder(name):
        return folder
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):
        if isinstance(cached := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(cached).parent
    return _download(name, revision, ["config.json"])


def _own_folder(name: str) -> Path | None:
    """None if the name is a Hugging Face id."""
    folder = typed_path(name)
    if folder.is_dir():
        return folder.absolute()
    if folder.exists():
        raise CheckpointError(f"{name} is a file, and a model is a folder with config.json and safetensors files")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CheckpointError(f"there is no folder {name}")
    return None


def _download_weights(name: str, snapshot: Path) -> Path:
    """Only those that will be read: a repository may hold a second copy in another format."""
    shards = read_index(snapshot).values() if (snapshot / INDEX).exists() else ["model*.safetensors"]
    return _download(name, snapshot.name, sorted(set(shards)))


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise CheckpointError(
            f"'{name}' is not a folder, and downloading it from Hugging Face failed: {reason}"
        ) from None
