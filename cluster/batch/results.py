"""A batch's output file, in OpenAI's format, which also records how far an interrupted run got."""

import contextlib
import fcntl
import json
import os
import shutil
import stat
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

from moesaic.cluster.batch.input_lines import ID_PREFIX, Line, parse_object
from moesaic.protos.errors import ConfigError

_LINE_START = f'{{"id": "{ID_PREFIX}'.encode()


class Results(contextlib.AbstractContextManager["Results"]):
    """The output file, locked for one run. Each result is one append, so an interruption can cut only the last line.

    Opening it keeps an earlier run's successes and removes everything else, so each input line ends up with one result.
    """

    def __init__(self, path: Path, wanted_ids: set[str]) -> None:
        self.done: set[str] = set()  # the ids of the lines that have a result
        self.failed = 0
        self.first_failure: str | None = None
        self._path = path
        self._files = contextlib.ExitStack()
        with self._files:
            try:
                self._file = self._open_and_lock(path)
                self._resume(wanted_ids)
            except BlockingIOError:
                raise ConfigError(f"another batch is writing to {path}") from None
            except OSError as error:
                raise ConfigError(f"cannot write to {path}: {error.strerror or 'it is not a file'}") from None
            self._files = self._files.pop_all()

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
            cause = f"'{line.custom_id}': {error_message(response)}" if response else line.error
            self.first_failure = self.first_failure or cause

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):  # on a full disk, `add` has already said so
            self._files.close()

    def _open_and_lock(self, path: Path) -> BinaryIO:
        """The file stays open and locked until the run ends."""
        file = self._files.enter_context(path.open("a+b"))
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise ConfigError(f"cannot write to {path}: it is not a file")
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return file

    def _resume(self, wanted_ids: set[str]) -> None:
        self._file.seek(0)
        kept: list[bool] = []
        for raw in self._file:
            is_cut_off = not raw.endswith(b"\n") and _LINE_START.startswith(raw[: len(_LINE_START)])
            if is_cut_off or not raw.strip():
                kept.append(False)
                continue
            result, _ = parse_object(raw.decode(errors="replace"))
            if not raw.startswith(_LINE_START) or not result or (result["id"] not in wanted_ids and _succeeded(result)):
                raise ConfigError(f"{self._path} holds something other than this input's results: name another file")
            kept.append(_succeeded(result) and result["id"] not in self.done)
            if kept[-1]:
                self.done.add(result["id"])
        if not all(kept):
            self._rewrite(kept)

    def _rewrite(self, kept: list[bool]) -> None:
        """Keep only these lines. They go to a copy, which replaces the file once it is complete and on the disk."""
        target = self._path.resolve()
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as folder:
            draft = Path(folder, target.name)
            copy = self._open_and_lock(draft)
            self._file.seek(0)
            copy.writelines(raw for raw, is_kept in zip(self._file, kept, strict=True) if is_kept)
            copy.flush()
            os.fsync(copy.fileno())
            shutil.copymode(target, draft)
            draft.replace(target)
        self._file = copy


def error_message(response: dict[str, Any]) -> str:
    match response["body"]:
        case {"error": {"message": str(message)}}:
            return message
    return f"status {response['status_code']}"


def _succeeded(result: dict[str, Any]) -> bool:
    return bool((result.get("response") or {}).get("status_code") == 200)
