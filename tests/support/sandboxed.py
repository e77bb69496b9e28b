"""Tasks for the router's sandbox. Its children import this module, so it imports little itself."""

import ctypes
import os
import time


def pid(state):
    return os.getpid()


def spin(state, cpu_s, pid_file=None):
    if pid_file:
        pid_file.with_suffix(".new").write_text(str(os.getpid()))
        pid_file.with_suffix(".new").rename(pid_file)
    end_s = time.process_time() + cpu_s
    while time.process_time() < end_s:
        pass
    return "done"


def sleep(state, seconds):
    time.sleep(seconds)
    return "done"


def allocate(state, size_bytes):
    return len(b"a" * size_bytes)


def crash(state):
    ctypes.string_at(0)


def fail(state):
    raise KeyError("a bug")
