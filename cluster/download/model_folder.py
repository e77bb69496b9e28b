"""Finding a model's folder from its name, and downloading the model if it is not on this machine."""

import contextlib
import json
from collections.abc import Collection
from pathlib import Path

from moesaic.cluster.download.supervisor import DownloadRequest, download
from moesaic.cluster.user_io.text_files import typed_path
from moesaic.protos.contracts.checkpoint_files import TIKTOKEN_FILE, read_json
from moesaic.protos.errors import CheckpointError, ConfigError
from moesaic.workers.models.checkpoint.digests import cache_folder
from moesaic.workers.models.checkpoint.index import RemoteShard, shard_names
from moesaic.workers.models.model import Model, describe_model, open_model

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
STALL_TIMEOUT_S = 300.0
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", TIKTOKEN_FILE, "vocab.json")
_OPTIONAL_TIMEOUT_S = 10.0  # for a download that the model may not need
_HEADERS_VERSION = 1


def fetch_model(
    name: str, revision: str | None = None, stall_timeout_s: float = STALL_TIMEOUT_S, weights: bool = True
) -> Model:
    """`name` is a folder or a Hugging Face id. A whole copy in the hub's cache is used with no network traffic.

    For an id, the result's folder is that of one commit, which pins the revision. If `weights` is false, only the
    shards' headers are downloaded where the hub allows it, so the result may describe weights that it cannot read.
    """
    if folder := _local_folder(name, revision):
        return open_model(folder)
    # The weights come last, so that they are not downloaded for a model that is then refused.
    snapshot = _fetch_small_files(name, revision, stall_timeout_s)
    describe_model(snapshot)
    if not _has_tokenizer(snapshot):
        raise CheckpointError(f"{name} has no tokenizer that works without its own code: {', '.join(_TOKENIZERS)}")
    if not _has_weights(snapshot):
        if not weights and (remote := _fetch_headers(name, snapshot, stall_timeout_s)):
            return open_model(snapshot, remote)
        download(DownloadRequest(name, snapshot.name, shard_names(snapshot)), stall_timeout_s)
    return open_model(snapshot)


def local_copy(
    name: str, folder: Path, weights: bool, stall_timeout_s: float = STALL_TIMEOUT_S, files: Collection[str] = ()
) -> Path:
    """Return this node's copy of the `folder` that `fetch_model(name)` returned on another node.

    `files` are the files that the other node has there. Any that are missing here are downloaded, at the same commit.
    """
    if not is_from_hub(name, folder):
        if not folder.is_dir():
            raise CheckpointError(
                f"its node has no folder {folder}: a model's folder must be at one path on every node"
            )
        return folder
    is_whole = _has_tokenizer(folder) and all((folder / file).exists() for file in files)
    if is_whole and (_has_weights(folder) or not weights):
        return folder
    snapshot = _fetch_small_files(name, folder.name, stall_timeout_s)
    if weights and not _has_weights(snapshot):
        download(DownloadRequest(name, snapshot.name, shard_names(snapshot)), stall_timeout_s)
    return snapshot


def is_from_hub(name: str, folder: Path) -> bool:
    """Whether `fetch_model(name)`, which returned this folder, took the name for a Hugging Face id."""
    return folder.parent.name == "snapshots" and folder.parents[1].name == f"models--{name.replace('/', '--')}"


def fetch_config(name: str, revision: str | None = None) -> Path:
    """Return a folder with the model's config.json, and any hf_quant_config.json. `name` may be the former's path."""
    path = typed_path(name)
    if path.is_file() and path.name == "config.json":
        return path.parent
    folder = _local_folder(name, revision) or _cached_snapshot(name, revision)
    return (
        folder
        or download(DownloadRequest(name, revision, ["config.json", "hf_quant_config.json"]), STALL_TIMEOUT_S).snapshot
    )


def _local_folder(name: str, revision: str | None) -> Path | None:
    """Return the folder that `name` refers to, or None if it is a Hugging Face id."""
    folder = typed_path(name)
    if folder.is_dir():
        if revision:
            raise ConfigError(f"revision is '{revision}', but {name} is a folder, and only a Hugging Face id has those")
        return folder.absolute()
    if folder.exists():
        raise CheckpointError(f"{name} is a file, and a model is a folder with config.json and safetensors files")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CheckpointError(f"there is no folder {name}")
    return None


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    """The revision's folder in the hub's cache, if that has at least its config.json."""
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):
        if isinstance(cached := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(cached).parent.resolve()
    return None


def _fetch_small_files(name: str, revision: str | None, stall_timeout_s: float) -> Path:
    """Get all but the weights. A cached snapshot with weights is completed at its own commit, so they stay usable."""
    cached = _cached_snapshot(name, revision)
    if not cached:
        return download(DownloadRequest(name, revision, SMALL_FILES), stall_timeout_s).snapshot
    missing = _missing_small_files(name, cached)
    if missing == []:
        return cached
    request = DownloadRequest(name, cached.name if _has_weights(cached) else revision, SMALL_FILES)
    if missing or not _has_tokenizer(cached):
        return download(request, stall_timeout_s).snapshot
    with contextlib.suppress(CheckpointError):  # the cache may be complete, and this machine may have no network
        return download(request, min(stall_timeout_s, _OPTIONAL_TIMEOUT_S)).snapshot
    return cached


def _missing_small_files(name: str, snapshot: Path) -> list[str] | None:
    """Return None if the cache has no list of the revision's files, as when another program has filled it."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError
    from huggingface_hub.utils import filter_repo_objects

    try:
        names = [file.path for file in get_cached_repo_tree(name, revision=snapshot.name)]
    except CachedRepoTreeNotFoundError:
        return None
    return [file for file in filter_repo_objects(names, allow_patterns=SMALL_FILES) if not (snapshot / file).exists()]


def _has_tokenizer(snapshot: Path) -> bool:
    return any((snapshot / file).exists() for file in _TOKENIZERS)


def _has_weights(snapshot: Path) -> bool:
    with contextlib.suppress(CheckpointError):
        return all((snapshot / shard).exists() for shard in shard_names(snapshot))
    return False


def _fetch_headers(name: str, snapshot: Path, stall_timeout_s: float) -> dict[str, RemoteShard] | None:
    """Return every shard's header, or None if the hub cannot give them all. They are cached for the next start."""
    names = shard_names(snapshot)
    record = cache_folder() / "headers" / f"{snapshot.parents[1].name}--{snapshot.name}.v{_HEADERS_VERSION}.json"
    with contextlib.suppress(CheckpointError, KeyError, TypeError):
        remembered = read_json(record)["shards"]
        return {shard: RemoteShard(*remembered[shard]) for shard in names}
    shards = download(DownloadRequest(name, snapshot.name, ["config.json"], headers_of=names), stall_timeout_s).shards
    if len(shards) < len(names):
        return None
    with contextlib.suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps({"version": _HEADERS_VERSION, "shards": shards}))
    return shards
