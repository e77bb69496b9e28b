"""Binding this process's threads and memory to some NUMA nodes."""

import contextlib
import ctypes
import errno
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

from moesaic.cluster.machine.numa import NumaNode

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261}  # glibc has no function for it
# Under these two, a page that its node has no room for goes to another. Under MPOL_BIND it would be an OOM kill.
_MPOL_PREFERRED = 1
_MPOL_INTERLEAVE = 3
_WORD_BITS = 8 * ctypes.sizeof(ctypes.c_ulong)


class Binding:
    """This process's binding to some NUMA nodes, which takes effect when it is made.

    A part that the system refuses is left out, since a worker can do without.
    """

    def __init__(self, nodes: Sequence[NumaNode]) -> None:
        self._numbers = [node.number for node in nodes]
        self.refusal = ""
        self.binds_cores = self.binds_memory = False
        try:
            _bind_all_threads({cpu for node in nodes for cpu in node.cpus})
            self.binds_cores = True
            _set_memory_policy(self._numbers)
            self.binds_memory = True
        except OSError as error:
            self.refusal = f"{'set_mempolicy' if self.binds_cores else 'sched_setaffinity'}: {error.strerror}"

    def __str__(self) -> str:
        """As `status` shows it."""
        if not self.binds_cores:
            return ""
        first, last = self._numbers[0], self._numbers[-1]
        is_run = len(self._numbers) == last - first + 1 > 1
        numbers = f"{first}-{last}" if is_run else ",".join(map(str, self._numbers))
        return numbers if self.binds_memory else f"{numbers} (cores only)"

    def include_this_thread(self) -> None:
        """A memory policy passes only to the threads that are started later, so an older one must call this."""
        if self.binds_memory:
            with contextlib.suppress(OSError):  # the cpuset has changed since
                _set_memory_policy(self._numbers)

    def bytes_elsewhere(self, root: Path = Path("/")) -> int:
        """How much of the process's own memory is on other NUMA nodes."""
        total = 0
        with contextlib.suppress(OSError):
            for mapping in (root / "proc/self/numa_maps").read_text(errors="replace").splitlines():
                if " file=" not in mapping and (page := re.search(r" kernelpagesize_kB=(\d+)", mapping)):
                    counts = re.findall(r" N(\d+)=(\d+)", mapping)
                    total += sum(int(pages) for node, pages in counts if int(node) not in self._numbers) * int(page[1])
        return total << 10


def _bind_all_threads(cpus: set[int]) -> None:
    """Repeat until no thread is new, since a thread that was not bound yet may have started another."""
    bound: set[Path] = set()
    while threads := set(Path("/proc/self/task").iterdir()) - bound:
        for thread in threads:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cpus)
        bound |= threads


def _set_memory_policy(numbers: Sequence[int]) -> None:
    """For the calling thread. Over several nodes, pages go to each in turn, so that all their bandwidth is used."""
    if platform.machine() not in _SET_MEMPOLICY:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    mask = (ctypes.c_ulong * (max(numbers) // _WORD_BITS + 1))()
    for number in numbers:
        mask[number // _WORD_BITS] |= 1 << number % _WORD_BITS
    mode = _MPOL_INTERLEAVE if len(numbers) > 1 else _MPOL_PREFERRED
    bits = len(mask) * _WORD_BITS + 1  # the kernel reads one bit fewer than it is told
    call = ctypes.c_long(_SET_MEMPOLICY[platform.machine()])
    if ctypes.CDLL(None, use_errno=True).syscall(call, ctypes.c_long(mode), mask, ctypes.c_ulong(bits)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
