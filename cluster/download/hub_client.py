"""The process that talks to the Hugging Face hub. `supervisor.py` starts it, and ends it if it makes no progress.

It reads one `Order` as a line of JSON, and exits when its input closes. It writes a JSON object on each line:
`progress` and `trouble` while it works, and then `failure`, or else `snapshot` with `shards`.
"""

import io
import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, get_session, hf_hub_url, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, filter_repo_objects, hf_raise_for_status, tqdm

from moesaic.cluster.download.supervisor import Order, remove_leftovers
from moesaic.protos.errors import CheckpointError
from moesaic.protos.process.output import QueuedOutput
from moesaic.workers.models.checkpoint.index import MAX_HEADER_BYTES, RemoteShard

_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_LONGEST_WAIT_S = 30
_TRIES_WITHOUT_ANSWER = 3  # few, so that a wrong name on a machine with no network is reported soon
_REPORT_EVERY_S = 0.2
_PIECE_BYTES = 16 << 10
_TOKEN_HINT = "set HF_TOKEN, or run `hf auth login`, on every node"


class _IncompleteError(Exception):
    """When the hub is busy, its client returns whatever the cache has, with no error."""


def _report(**fields: Any) -> None:
    sys.stdout.write(json.dumps(fields) + "\n")
    sys.stdout.flush()


class _ReportingBar(tqdm):
    """The hub's Xet client may hold bytes in memory for long, so those on disk do not show all progress."""

    _reported_s = 0.0

    def update(self, n: float | None = 1) -> Any:
        if n and n > 0 and time.monotonic() > self._reported_s + _REPORT_EVERY_S:
            self._reported_s = time.monotonic()
            _report(progress="bytes")
        return super().update(n)


def _fetch(order: Order) -> dict[str, Any]:
    info = HfApi().model_info(order.name, revision=order.revision)
    names = [file.rfilename for file in info.siblings or ()]
    snapshot = Path(
        snapshot_download(order.name, revision=order.revision, allow_patterns=order.patterns, tqdm_class=_ReportingBar)
    )
    wanted = filter_repo_objects(names, allow_patterns=order.patterns)
    if snapshot.name != info.sha or not all((snapshot / name).exists() for name in wanted):
        raise _IncompleteError("it did not send every file")
    return {"snapshot": str(snapshot), "shards": _describe_shards(order, snapshot.name) if order.headers_of else {}}


def _describe_shards(order: Order, commit: str) -> dict[str, RemoteShard]:
    """Those of `order.headers_of` whose SHA-256 the hub knows."""

    def describe(file: RepoFile, sha256: str) -> RemoteShard:
        url = hf_hub_url(order.name, file.path, revision=commit)
        header_bytes = int.from_bytes(_read_start(url, 8), "little")
        if 8 + header_bytes > min(file.size, MAX_HEADER_BYTES):
            raise CheckpointError(f"{file.path} is cut short, or is not a safetensors file")
        header = _read_start(url, 8 + header_bytes)[8:].decode()
        _report(progress=file.path)
        return RemoteShard(header, file.size, sha256)

    tree = HfApi().list_repo_tree(order.name, revision=commit, recursive=True)
    with ThreadPoolExecutor(8) as pool:
        shards = {
            file.path: pool.submit(describe, file, file.lfs.sha256)
            for file in tree
            if isinstance(file, RepoFile) and file.lfs and file.path in order.headers_of
        }
    return {name: shard.result() for name, shard in shards.items()}


def _read_start(url: str, size_bytes: int) -> bytes:
    """A mirror may ignore the range, so stop reading at its end."""
    content = bytearray()
    with get_session().stream("GET", url, headers=build_hf_headers() | {"Range": f"bytes=0-{size_bytes - 1}"}) as reply:
        hf_raise_for_status(reply)
        for piece in reply.iter_bytes():
            content += piece
            if len(content) >= size_bytes:
                break
    return bytes(content[:size_bytes])


def _fetch_patiently(order: Order) -> dict[str, Any]:
    """Try for as long as the hub says that it is busy. The parent decides when that has been too long."""
    wait_s = 0.5
    tries_left = _TRIES_WITHOUT_ANSWER
    while True:
        try:
            return _fetch(order)
        except Exception as error:
            answer = _answer_behind(error)
            is_busy = answer.response.status_code in _BUSY_STATUSES if answer else isinstance(error, _IncompleteError)
            if not is_busy:
                tries_left -= 1
                if answer or not tries_left or _will_last(error):
                    return {"failure": _explain(order, answer or error)}
            _report(trouble=_explain(order, answer or error))
            asked = answer.response.headers.get("Retry-After", "") if answer else ""
        time.sleep(max(wait_s, int(asked) if asked.isdecimal() else 0))
        wait_s = min(2 * wait_s, _LONGEST_WAIT_S)


def _will_last(error: Exception) -> bool:
    """A malformed name, a damaged shard or a full disk, unlike a broken connection."""
    is_local = isinstance(error, OSError) and error.errno is not None
    return is_local or isinstance(error, CheckpointError | OfflineModeIsEnabled | ValueError)


def _answer_behind(error: BaseException | None) -> HfHubHTTPError | None:
    """The hub's client wraps some of the hub's refusals in errors of its own."""
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error


def _explain(order: Order, error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return f"the model is gated and needs a token: ask for access on its page, then {_TOKEN_HINT}"
    if isinstance(error, RevisionNotFoundError):
        return f"it has no revision '{order.revision}'"
    if isinstance(error, RepositoryNotFoundError):
        return f"there is no such model, or it is private and needs a token: {_TOKEN_HINT}"
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        hint = f", so the token is missing or not valid for it: {_TOKEN_HINT}" if status in (401, 403) else ""
        return f"the hub answered {status} {error.response.reason_phrase}{hint}"
    return " ".join(str(error).split()) or type(error).__name__


def _exit_with_parent(order: Order) -> None:
    """Its input closes when the parent ends, however it ends. Only a new process image stops the hub client's threads
    and frees their locks, so that their files can be removed.
    """
    while os.read(0, 1):
        pass
    os.execv(sys.executable, [sys.executable, "-P", "-m", __spec__.name, order.name])


def main() -> None:
    if len(sys.argv) > 1:
        remove_leftovers(sys.argv[1])
        return
    # The progress bars must not fail or hold up the download, whatever becomes of the terminal.
    sys.stderr = io.TextIOWrapper(QueuedOutput(2, lambda lines, reason: b""), errors="replace", write_through=True)
    order = Order(**json.loads(sys.stdin.readline()))
    _report(progress="started")
    threading.Thread(target=_exit_with_parent, args=(order,), daemon=True).start()
    constants.DOWNLOAD_CHUNK_SIZE = _PIECE_BYTES  # progress is judged by the bytes on disk
    _report(**_fetch_patiently(order))


if __name__ == "__main__":
    main()
