"""A batch's input and output files, in OpenAI's format, and which input lines the output still lacks."""

import fcntl
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from moesaic.cluster.text_files import is_damaged, read_text
from moesaic.protos.errors import ConfigError
from moesaic.router.validation import MAX_REQUEST_BYTES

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
    """The output file. Each result is one append, so an interruption can only tear the last line."""

    def __init__(self, path: Path, wanted_ids: set[str]) -> None:
        self.done: set[str] = set()
        self.failed = 0
        self._path = path
        try:
            self._file = path.open("a+b")
        except OSError as error:
            raise ConfigError(f"cannot write to {path}: {error.strerror}") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._resume(wanted_ids)
        except BaseException as error:
            self._file.close()
            if isinstance(error, BlockingIOError):
                raise ConfigError(f"another batch is writing to {path}") from None
            raise

    def add(self, line: Line, response: dict[str, Any] | None) -> None:
        """`response` is None for a line that could not be sent."""
        error = None if response else {"code": "invalid_line", "message": line.error}
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        try:
            self._file.write(json.dumps(result).encode() + b"\n")
            self._file.flush()
        except OSError as failure:
            raise ConfigError(f"cannot write to {self._path}: {failure.strerror}") from None
        self._count(result)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def _resume(self, wanted_ids: set[str]) -> None:
        self._file.seek(0)
        whole_bytes = 0
        for raw in self._file:
            if not raw.endswith(b"\n") and _LINE_START.startswith(raw[: len(_LINE_START)]):
                break
            whole_bytes += len(raw)
            if not raw.strip():
                continue
            result, _ = _parse(raw.decode(errors="replace"))
            # The error of a line that has since been mended may stay.
            if not raw.startswith(_LINE_START) or not result or (result["id"] not in wanted_ids and _succeeded(result)):
                raise ConfigError(f"{self._path} holds something other than this input's results: name another file")
            if result["id"] in wanted_ids:
                self._count(result)
        self._file.truncate(whole_bytes)

    def _count(self, result: dict[str, Any]) -> None:
        self.done.add(result["id"])
        self.failed += not _succeeded(result)


def _succeeded(result: dict[str, Any]) -> bool:
    return bool((result.get("response") or {}).get("status_code") == 200)
