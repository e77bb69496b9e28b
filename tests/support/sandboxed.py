"""Tasks for the router's sandbox. Its children import this module, so it imports little itself."""

import ctypes
import os
import time


def pid(state):
    return os.getpid()


def spin(state, cpu_s, announce_in=None):
    if announce_in:
        announce_in.with_suffix(".new").write_text(str(os.getpid()))
        announce_in.with_suffix(".new").rename(announce_in)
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
