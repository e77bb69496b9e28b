"""Logs as JSON lines. Neither keys nor prompts may be passed to a logger."""

import json
import logging
from datetime import UTC, datetime
from pathlib import Path

from moesaic.protos.errors import ConfigError


def log_event(logger: logging.Logger, event: str, **fields: object) -> None:
    logger.info(event, extra={"fields": fields})


class JsonFormatter(logging.Formatter):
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


def start_logging(process_name: str, level: str, file: Path | None) -> None:
    """Processes may share a file, since each line is one append. Without one, lines go to standard error."""
    try:
        handler = logging.FileHandler(file) if file else logging.StreamHandler()
    except OSError as error:
        raise ConfigError(f"cannot write to log.file {file}: {error.strerror}") from None
    handler.setFormatter(JsonFormatter(process_name))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("moesaic").setLevel(level.upper())
