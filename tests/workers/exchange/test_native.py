"""The mailboxes' C++ under AddressSanitizer and ThreadSanitizer. The tests themselves are in `native/`."""

import functools
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HERE = Path(__file__).parent / "native"
WORKERS = Path(__file__).parents[3] / "workers"
MAILBOXES = WORKERS / "exchange" / "native"
SOURCES = [*HERE.glob("*.cpp"), *(path for path in MAILBOXES.glob("*.cpp") if path.name != "binding.cpp")]
SOURCES += [
    WORKERS / "kernels" / "native" / f"{name}.cpp" for name in ("kernels", "experts", "packing", "pool", "portable")
]
FLAGS = ["-std=c++17", "-O1", "-g1", "-ffp-contract=off", "-fno-strict-aliasing", "-Wno-psabi", "-pthread"]
ADDRESS, THREAD = "address,undefined", "thread"
ONE_THREAD = ["fuzzed_shared_calls", "stopped_senders"]
SEVERAL_THREADS = ["traffic", "fuzzed_calls", "fuzzed_replies", "cut_streams"]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @functools.cache
    def build(sanitizer):
        program = tmp_path_factory.mktemp("native") / "tests"
        checks = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"]
        subprocess.run(["c++", *FLAGS, *checks, "-I", MAILBOXES, *SOURCES, "-o", program], check=True)
        return program

    return build


@pytest.mark.parametrize(
    ("sanitizer", "name"),
    [*((ADDRESS, name) for name in SEVERAL_THREADS + ONE_THREAD), *((THREAD, name) for name in SEVERAL_THREADS)],
)
def test_it_passes_under_the_sanitizer(build, sanitizer, name):
    # GCC's sanitizers before version 14 fail at random on kernels that randomize addresses widely.
    result = subprocess.run(["setarch", "-R", build(sanitizer), name], capture_output=True, text=True)
    print(result.stdout)
    assert (result.returncode, result.stderr) == (0, "")
