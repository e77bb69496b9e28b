"""`serve --detach`: the same command in a session of its own, followed until it is ready."""

import contextlib
import os
import select
import subprocess
import sys
import tempfile
from pathlib import Path

from moesaic.cluster.machine.temp_space import check_space, temp_folder
from moesaic.cluster.user_io.terminal import say
from moesaic.protos.process.logs import drain_printing, queue_printing

_READY_FD = "MOESAIC_READY_FD"
_ECHO_S = 0.1  # how often the log's new lines are shown


def run_detached(arguments: list[str]) -> int:
    """Start `moesaic ARGUMENTS`, echo its output until it serves or fails, and return an exit status."""
    queue_printing("serve")
    folder = temp_folder()
    check_space(folder)
    log_fd, log_name = tempfile.mkstemp(prefix="moesaic-", suffix=".log", dir=folder)
    ready_reader, ready_writer = os.pipe()
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "moesaic.cluster", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=log_fd,
        stderr=log_fd,
        pass_fds=[ready_writer],
        env=os.environ | {_READY_FD: str(ready_writer)},
        start_new_session=True,
    )
    with Path(log_name).open("rb") as log, os.fdopen(ready_reader, "rb", buffering=0) as ready:
        try:
            while True:
                is_ready, _, _ = select.select([ready], [], [], _ECHO_S)
                status = process.poll()
                if news := log.read():
                    sys.stdout.buffer.write(news)
                if status is not None:
                    check_space(folder)  # a full disk would have lost its error message
                    return status or 1
                if is_ready:
                    say(f"Log:   {log_name} (process {process.pid})")
                    return 0
        except KeyboardInterrupt:
            process.terminate()
            process.wait()
            raise


def is_detached() -> bool:
    return _READY_FD in os.environ


def signal_ready() -> None:
    """In a detached process, let the command that started it return, if that is still there."""
    if descriptor := os.environ.get(_READY_FD):
        drain_printing()  # that command shows only what the log already has
        with contextlib.suppress(BrokenPipeError), os.fdopen(int(descriptor), "wb", buffering=0) as ready:
            ready.write(b"1")
