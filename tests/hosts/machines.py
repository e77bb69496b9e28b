"""Test hosts that pass for machines: each has its own processes, /tmp, home folder and sshd, and no way out."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from bench.harness.network_namespaces import make_hosts
from tests.support.clusters import wait_for

SHARED = Path("/srv/shared")  # as every machine sees it

# They cannot download, so they borrow this environment's packages, and share one build of the kernels.
_PROFILE = f"""
export PATH={SHARED}/bin:$PATH PYTHONPATH=/srv/packages
export PIP_NO_INDEX=1 PIP_NO_BUILD_ISOLATION=0 SKBUILD_BUILD_DIR={SHARED}/build
"""
_BOOT = """
set -e
mount --bind "$1" /srv
mount --bind "$2" /srv/shared
mount --bind "$3" /srv/packages
mount --bind /srv/tmp /tmp
mount --bind /srv/passwd /etc/passwd
mount --bind /srv/hosts /etc/hosts
mount -t tmpfs none /dev/shm
mount -t tmpfs none /run
mkdir /run/sshd
hostname "$4"
/usr/sbin/sshd -D -f /dev/null -h /srv/shared/key -o AuthorizedKeysFile=/srv/shared/key.pub -o StrictModes=no &
wait
"""


class Machine:
    def __init__(self, host, folder, shared):
        self.host, self.address, self.home, self.tmp = host, host.address, folder / "home", folder / "tmp"
        self.shared, self._folder = shared, folder
        for name in ("home", "tmp", "shared", "packages"):
            (folder / name).mkdir(parents=True)
        (self.home / ".bashrc").write_text(_PROFILE)
        (self.home / ".hushlogin").touch()
        (self.home / "moesaic" / "workers").mkdir(parents=True)  # someone's checkout, which must not be imported
        (self.home / "moesaic" / "workers" / "__init__.py").touch()
        (folder / "passwd").write_text(f"ubuntu:*:0:0::/srv/home:/bin/bash\n{Path('/etc/passwd').read_text()}")
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{host.address} {host.name}\n")
        self._power_on()

    def _power_on(self):
        packages = Path(psutil.__file__).parents[1]
        isolated = ["unshare", "--pid", "--mount", "--uts", "--fork", "--kill-child", "--mount-proc"]
        arguments = map(str, [self._folder, self.shared, packages, self.host.name])
        self._boot = subprocess.Popen(self.host.command(*isolated, "bash", "-c", _BOOT, "boot", *arguments))
        wait_for(self._answers)
        self._own = set(self._pids())

    def processes(self):
        """The command lines of all that has been started since it booted."""
        lines = []
        for pid in set(self._pids()) - self._own:
            with contextlib.suppress(OSError):
                lines.append(Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " "))
        return lines

    def power_off(self):
        self._boot.kill()
        self._boot.wait()

    @contextlib.contextmanager
    def powered_off(self):
        """Its kernel closes no connection. Afterwards it boots with its home folder, and an empty /tmp."""
        with self.host.cut_off():
            self.power_off()
            wait_for(lambda: not self._pids())
            yield
            self.host.reset()
        shutil.rmtree(self.tmp)
        self.tmp.mkdir()
        self._power_on()

    def process(self, own_pid):
        """The process that has this id on the machine."""
        for pid in self._pids():
            with contextlib.suppress(OSError):
                if f"\nNSpid:\t{pid}\t{own_pid}\n" in Path(f"/proc/{pid}/status").read_text():
                    return psutil.Process(int(pid))
        raise ProcessLookupError(own_pid)

    def _pids(self):
        return subprocess.check_output(["ip", "netns", "pids", self.host.name], text=True).split()

    def _answers(self):
        with contextlib.suppress(OSError), socket.create_connection((self.address, 22), 1) as connection:
            connection.recv(100)
            return True
        return False


def make_shared_folder(folder):
    """It gets the machines' programs and the ssh key."""
    (programs := folder / "bin").mkdir()
    (programs / "python3").symlink_to(os.path.realpath(sys.executable))
    (programs / "ray").write_text(
        '#!/bin/sh\nexec python3 -P -m ray.scripts.scripts "$@"\n'
    )  # borrowed without its script
    (programs / "ray").chmod(0o755)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    return folder


@contextlib.contextmanager
def make_machines(count, folder, shared):
    """The caller must have a network namespace of its own."""
    with make_hosts(count, reachable=True) as hosts, contextlib.ExitStack() as stack:
        machines = []
        for host in hosts:
            machines.append(Machine(host, folder / host.name, shared))
            stack.callback(machines[-1].power_off)
        yield machines
