"""Logs as JSON lines, which never block or fail their process. Neither keys nor prompts may be passed to a logger."""

import functools
import io
import json
import logging
import os
import sys
from datetime import UTC, datetime
from pathlib import Path

from moesaic.protos.errors import ConfigError
from moesaic.protos.process.output import QueuedOutput

# By device and inode. Standard output and error share a queue if they lead to one place, which keeps them in order.
_standard_outputs: dict[tuple[int, int], QueuedOutput] = {}


def log_event(logger: logging.Logger, event: str, **fields: object) -> None:
    logger.info(event, extra={"fields": fields})


def log_warning(logger: logging.Logger, event: str, **fields: object) -> None:
    logger.warning(event, extra={"fields": fields})


class JsonFormatter(logging.Formatter):
    """The format of a log line: one JSON object."""

    def __init__(self, process_name: str) -> None:
        super().__init__()
        self._process_name = process_name

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process_name,
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _QueuedHandler(logging.Handler):
    def __init__(self, output: QueuedOutput) -> None:
        super().__init__()
        self._output = output

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._output.write(f"{self.format(record)}\n".encode())
        except Exception:  # a record that cannot be formatted
            self.handleError(record)

    def flush(self) -> None:
        self._output.drain()


def start_logging(process_name: str, level: str, file: Path | None) -> None:
    """Processes may share a file, since each line is one append. Without one, lines go to standard error."""
    output = standard_error = _standard_output(process_name, sys.__stderr__)
    if file:

        def complain(reason: str) -> None:
            standard_error.write(_own_line(process_name, "cannot write to log.file", file=str(file), reason=reason))

        output = QueuedOutput(file, functools.partial(_describe_gap, process_name), complain)
    handler = _QueuedHandler(output)
    handler.setFormatter(JsonFormatter(process_name))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("moesaic").setLevel(level.upper())


def queue_printing(process_name: str) -> None:
    """From here on, what this process or its libraries print can neither block nor fail, and may be dropped."""
    for name, stream in (("stdout", sys.__stdout__), ("stderr", sys.__stderr__)):
        output = _standard_output(process_name, stream)
        encoding = stream.encoding if stream else None
        setattr(sys, name, io.TextIOWrapper(output, encoding, errors="backslashreplace", line_buffering=True))


def drain_printing() -> None:
    """Wait briefly until what was printed is written. An ordinary exit does this by itself, and `os._exit` does not."""
    for output in _standard_outputs.values():
        output.drain()


def check_log_file(file: Path | None) -> None:
    """Refuse a log file that cannot be written. Once the cluster runs, such a failure only loses lines."""
    try:
        if file and not file.is_fifo():  # whose reader would take the closing for the end
            file.open("ab").close()
    except OSError as error:
        raise ConfigError(f"cannot write to log.file {file}: {error.strerror}") from None


def _standard_output(process_name: str, stream: io.TextIOWrapper | None) -> QueuedOutput:
    """A stream is None if the process was started with it closed."""
    target = stream.fileno() if stream else Path(os.devnull)
    status = os.stat(target)  # noqa: PTH116
    if (place := (status.st_dev, status.st_ino)) not in _standard_outputs:
        _standard_outputs[place] = QueuedOutput(target, functools.partial(_describe_gap, process_name))
    return _standard_outputs[place]


def _describe_gap(process_name: str, lines: int, reason: str) -> bytes:
    return _own_line(process_name, "log lines dropped", lines=lines, reason=reason)


def _own_line(process_name: str, event: str, **fields: object) -> bytes:
    record = logging.makeLogRecord({"levelname": "WARNING", "msg": event, "fields": fields})
    return f"{JsonFormatter(process_name).format(record)}\n".encode()
