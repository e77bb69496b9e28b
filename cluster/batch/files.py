"""A batch's input and output files, in OpenAI's format, and which input lines the output still lacks."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from moesaic.cluster.user_io.text_files import is_damaged, read_text
from moesaic.protos.errors import ConfigError
from moesaic.router.messages.validation import MAX_REQUEST_BYTES

URLS = ("/v1/chat/completions", "/v1/completions")
_ID_PREFIX = "batch_req_"
_LINE_START = f'{{"id": "{_ID_PREFIX}'.encode()


@dataclass(frozen=True)
class Line:
    id: str  # follows from the content, not from how the file was saved or where the line stands
    custom_id: str | None
    url: str
    body: dict[str, Any]
    error: str | None


def read_lines(path: Path) -> Iterator[Line]:
    text = read_text(path, "batch file")
    if text.lstrip().startswith(("[", "{\n")):
        raise ConfigError(f"{path} must have one whole JSON object on each line, not an array or indented JSON")
    contents: Counter[str] = Counter()
    custom_ids: dict[str, int] = {}
    for number, raw in enumerate(text.split("\n"), 1):
        if not (line := raw.strip().removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")):  # joined files keep their BOMs
            continue
        entry, error = _parse(line)
        custom_id = str(entry["custom_id"]) if type(entry.get("custom_id")) in (str, int) else None
        if not (error := error or _check(entry, custom_id)) and custom_id:
            first = custom_ids.setdefault(custom_id, number)
            error = None if first == number else f"its custom_id is that of line {first}"
        content = hashlib.sha256(json.dumps(entry or line, sort_keys=True).encode()).hexdigest()[:20]
        contents[content] += 1
        url, body = ("", {}) if error else (entry["url"].strip(), entry["body"])
        yield Line(
            f"{_ID_PREFIX}{content}{contents[content]}", custom_id, url, body, error and f"line {number}: {error}"
        )


def _parse(line: str) -> tuple[dict[str, Any], str | None]:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        return {}, f"it is not valid JSON: {getattr(error, 'msg', error)} (column {getattr(error, 'colno', 1)})"
    if not isinstance(entry, dict):
        return {}, "it is not a JSON object"
    return entry, "the text is neither UTF-8 nor UTF-16; save it as UTF-8" if is_damaged(line) else None


def _check(entry: dict[str, Any], custom_id: str | None) -> str | None:
    if not custom_id:
        return "it has no custom_id"
    if str(entry.get("method") or "POST").strip().upper() != "POST":
        return "its method must be POST"
    if str(entry.get("url")).strip() not in URLS:
        return f"its url must be {' or '.join(URLS)}"
    if not isinstance(entry.get("body"), dict):
        return "its body must be a JSON object"
    return f"its body is above {MAX_REQUEST_BYTES:,} bytes" if len(json.dumps(entry)) > MAX_REQUEST_BYTES else None


class Results:
    """The output file. Each result is one append, so an interruption can only tear the last line.

    Opening it keeps the earlier successes and removes the rest, so that each line ends with one result.
    """

    def __init__(self, path: Path, wanted_ids: set[str]) -> None:
        self.done: set[str] = set()
        self.failed = 0
        self.first_failure: str | None = None
        self._path = path
        with contextlib.ExitStack() as files:
            self._files = files
            try:
                self._file = self._hold(path)
                self._resume(wanted_ids)
            except BlockingIOError:
                raise ConfigError(f"another batch is writing to {path}") from None
            except OSError as error:
                raise ConfigError(f"cannot write to {path}: {error.strerror or 'it is not a file'}") from None
            self._files = files.pop_all()

    def add(self, line: Line, response: dict[str, Any] | None) -> None:
        """`response` is None for a line that could not be sent."""
        error = None if response else {"code": "invalid_line", "message": line.error}
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        try:
            self._file.write(json.dumps(result).encode() + b"\n")
            self._file.flush()
        except OSError as failure:
            raise ConfigError(f"cannot write to {self._path}: {failure.strerror}") from None
        self.done.add(line.id)
        if not _succeeded(result):
            self.failed += 1
            self.first_failure = self.first_failure or line.error or f"'{line.custom_id}': {_refusal(response or {})}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):  # on a full disk, `add` has already said so
            self._files.close()

    def _hold(self, path: Path) -> BinaryIO:
        """Open and lock a file until the run ends."""
        file = self._files.enter_context(path.open("a+b"))
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise ConfigError(f"cannot write to {path}: it is not a file")
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return file

    def _resume(self, wanted_ids: set[str]) -> None:
        self._file.seek(0)
        kept: list[bool] = []
        for raw in self._file:
            is_torn = not raw.endswith(b"\n") and _LINE_START.startswith(raw[: len(_LINE_START)])
            if is_torn or not raw.strip():
                kept.append(False)
                continue
            result, _ = _parse(raw.decode(errors="replace"))
            if not raw.startswith(_LINE_START) or not result or (result["id"] not in wanted_ids and _succeeded(result)):
                raise ConfigError(f"{self._path} holds something other than this input's results: name another file")
            kept.append(_succeeded(result) and result["id"] not in self.done)
            if kept[-1]:
                self.done.add(result["id"])
        if not all(kept):
            self._rewrite(kept)

    def _rewrite(self, kept: list[bool]) -> None:
        """Through a copy, which takes the file's place only when it is whole and on the disk."""
        target = self._path.resolve()
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as folder:
            copy = self._hold(draft := Path(folder, target.name))
            self._file.seek(0)
            copy.writelines(raw for raw, is_kept in zip(self._file, kept, strict=True) if is_kept)
            copy.flush()
            os.fsync(copy.fileno())
            shutil.copymode(target, draft)
            draft.replace(target)
        self._file = copy


def _refusal(response: dict[str, Any]) -> str:
    match response["body"]:
        case {"error": {"message": str(message)}}:
            return message
    return f"status {response['status_code']}"


def _succeeded(result: dict[str, Any]) -> bool:
    return bool((result.get("response") or {}).get("status_code") == 200)
