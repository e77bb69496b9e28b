"""The process that talks to the Hugging Face hub. `supervisor.py` starts it, and ends it if it makes no progress.

It reads one `DownloadRequest` as a line of JSON, and exits when its input closes. It writes one JSON object on each
line. While it works, these have the key `progress` or `trouble`. The last has `failure`, or `snapshot` and `shards`.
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

from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_url, snapshot_download
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, filter_repo_objects, hf_raise_for_status, tqdm

from moesaic.cluster.download.supervisor import DownloadRequest, remove_leftovers
from moesaic.protos.errors import CheckpointError
from moesaic.protos.process.back_off import BackOff
from moesaic.protos.process.output import QueuedOutput
from moesaic.workers.models.checkpoint.index import MAX_HEADER_BYTES, RemoteShard

_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_PERMANENT_ERRORS = (CheckpointError, errors.OfflineModeIsEnabled, ValueError)  # the last is for a malformed name
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30
_TRIES_WITHOUT_ANSWER = 3  # few, so that a wrong name on a machine with no network is reported soon
_REPORT_EVERY_S = 0.2
_PIECE_BYTES = 16 << 10
_TOKEN_HINT = "set HF_TOKEN, or run `hf auth login`, on every node"


class _IncompleteError(Exception):
    """Some files are missing. When the hub is busy, its client returns whatever the cache has, with no error."""


def _report(**fields: Any) -> None:
    sys.stdout.write(json.dumps(fields) + "\n")
    sys.stdout.flush()


class _ReportingBar(tqdm):
    """A progress bar that reports to the parent, since the hub's Xet client can keep bytes off the disk for long."""

    _reported_s = 0.0

    def update(self, n: float | None = 1) -> Any:
        if n and n > 0 and time.monotonic() > self._reported_s + _REPORT_EVERY_S:
            self._reported_s = time.monotonic()
            _report(progress="bytes")
        return super().update(n)


def _fetch(request: DownloadRequest) -> dict[str, Any]:
    name, revision, patterns, headers_of = request
    info = HfApi().model_info(name, revision=revision)
    snapshot = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=_ReportingBar))
    wanted = filter_repo_objects([file.rfilename for file in info.siblings or ()], allow_patterns=patterns)
    if snapshot.name != info.sha or not all((snapshot / file).exists() for file in wanted):
        raise _IncompleteError("it did not send every file")
    return {"snapshot": str(snapshot), "shards": _describe_shards(request, snapshot.name) if headers_of else {}}


def _describe_shards(request: DownloadRequest, commit: str) -> dict[str, RemoteShard]:
    """Fetch the header of each shard in `request.headers_of` whose SHA-256 the hub knows."""

    def describe(file: RepoFile, sha256: str) -> RemoteShard:
        url = hf_hub_url(request.name, file.path, revision=commit)
        header_bytes = int.from_bytes(_read_start(url, 8), "little")
        if 8 + header_bytes > min(file.size, MAX_HEADER_BYTES):
            raise CheckpointError(f"{file.path} is cut short, or is not a safetensors file")
        header = _read_start(url, 8 + header_bytes)[8:].decode()
        _report(progress=file.path)
        return RemoteShard(header, file.size, sha256)

    tree = HfApi().list_repo_tree(request.name, revision=commit, recursive=True)
    with ThreadPoolExecutor(8) as pool:
        shards = {
            file.path: pool.submit(describe, file, file.lfs.sha256)
            for file in tree
            if isinstance(file, RepoFile) and file.lfs and file.path in request.headers_of
        }
    return {name: shard.result() for name, shard in shards.items()}


def _read_start(url: str, size_bytes: int) -> bytes:
    """Read a file's first bytes. A mirror may ignore the Range header, so stop once there are enough."""
    content = bytearray()
    with get_session().stream("GET", url, headers=build_hf_headers() | {"Range": f"bytes=0-{size_bytes - 1}"}) as reply:
        hf_raise_for_status(reply)
        for piece in reply.iter_bytes():
            content += piece
            if len(content) >= size_bytes:
                break
    return bytes(content[:size_bytes])


def _fetch_with_retries(request: DownloadRequest) -> dict[str, Any]:
    """Try for as long as the hub says that it is busy. The parent decides when that has been too long."""
    back_off = BackOff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S)
    tries_left = _TRIES_WITHOUT_ANSWER
    while True:
        try:
            return _fetch(request)
        except Exception as error:
            answer = _http_error_behind(error)
            is_busy = answer.response.status_code in _BUSY_STATUSES if answer else isinstance(error, _IncompleteError)
            if not is_busy:
                tries_left -= 1
                is_local = isinstance(error, OSError) and error.errno is not None  # such as a full disk
                if answer or not tries_left or is_local or isinstance(error, _PERMANENT_ERRORS):
                    return {"failure": _explain(request, answer or error)}
            _report(trouble=_explain(request, answer or error))
            retry_after = answer.response.headers.get("Retry-After", "") if answer else ""
        time.sleep(max(back_off.next_pause_s(), int(retry_after) if retry_after.isdecimal() else 0))


def _http_error_behind(error: BaseException | None) -> errors.HfHubHTTPError | None:
    """Find the HTTP error that caused `error`, since the hub's client wraps some in errors of its own."""
    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error


def _explain(request: DownloadRequest, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated and needs a token: ask for access on its page, then {_TOKEN_HINT}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision '{request.revision}'"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"there is no such model, or it is private and needs a token: {_TOKEN_HINT}"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        hint = f", so the token is missing or not valid for it: {_TOKEN_HINT}" if status in (401, 403) else ""
        return f"the hub answered {status} {error.response.reason_phrase}{hint}"
    return " ".join(str(error).split()) or type(error).__name__


def _exit_with_parent(request: DownloadRequest) -> None:
    """Wait until the parent ends, which closes this process's input, and then remove the partial files.

    The hub client's threads hold locks on those files. Only `execv` stops the threads and frees the locks.
    """
    while os.read(0, 1):
        pass
    os.execv(sys.executable, [sys.executable, "-P", "-m", __spec__.name, request.name])


def main() -> None:
    if len(sys.argv) > 1:  # `_exit_with_parent` has restarted this process to clean up
        remove_leftovers(sys.argv[1])
        return
    # The progress bars must not fail or hold up the download, whatever becomes of the terminal.
    sys.stderr = io.TextIOWrapper(QueuedOutput(2, lambda lines, reason: b""), errors="replace", write_through=True)
    request = DownloadRequest(**json.loads(sys.stdin.readline()))
    _report(progress="started")
    threading.Thread(target=_exit_with_parent, args=(request,), daemon=True).start()
    constants.DOWNLOAD_CHUNK_SIZE = _PIECE_BYTES  # small, since the parent judges progress by the bytes on disk
    _report(**_fetch_with_retries(request))


if __name__ == "__main__":
    main()
