"""The temporary folder, which holds a private Ray's files and a detached cluster's log."""

import shutil
import tempfile

from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.errors import ConfigError

_MIN_FREE_BYTES = 4 << 20  # starting a cluster writes far less than this


def temp_folder() -> str:
    try:
        return tempfile.gettempdir()
    except FileNotFoundError:
        raise ConfigError("no temporary folder can be written to: set TMPDIR to one with free space") from None


def check_space(folder: str) -> None:
    """Refuse a full disk. Ray would fail on it without saying why, since it could not write its log either."""
    free_bytes = shutil.disk_usage(folder).free
    if free_bytes < _MIN_FREE_BYTES:
        raise ConfigError(
            f"the temporary folder {folder} is full, with {format_size(free_bytes)} left: make room, or set TMPDIR to"
            " another"
        )
