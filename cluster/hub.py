"""From a model's name to a checked folder, downloading it if need be."""

import contextlib
from pathlib import Path

from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.families import Model, describe_model, open_model

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHTS = ["model*.safetensors"]


def fetch_model(name: str) -> Model:
    """`name` is a folder or a Hugging Face id. A whole copy in the hub's cache is used with no network traffic.

    The result names a snapshot's folder, which pins the revision.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return open_model(folder.absolute())
    if folder.exists():
        raise CheckpointError(f"{name} is a file, and a model is a folder with config.json and safetensors files")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CheckpointError(f"there is no folder {name}")

    from huggingface_hub import snapshot_download

    with contextlib.suppress(CheckpointError, OSError, ValueError):
        return open_model(Path(snapshot_download(name, local_files_only=True, allow_patterns=SMALL_FILES + _WEIGHTS)))
    # The weights come last, so that a whole set of them means a whole model, and a refusal costs no download.
    snapshot = _download(name, None, SMALL_FILES)
    describe_model(snapshot)
    return open_model(_download(name, snapshot.name, _WEIGHTS))


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise CheckpointError(
            f"'{name}' is not a folder, and downloading it from Hugging Face failed: {reason}"
        ) from None
