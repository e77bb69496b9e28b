"""Test hosts on one machine: network namespaces, joined by a bridge that reaches nothing else. It needs root."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

_SUBNET = "10.213.0"


def _run(*command: str) -> None:
    subprocess.run(command, check=True)


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    def command(self, *arguments: str) -> list[str]:
        return ["ip", "netns", "exec", self.name, *arguments]

    def limit(self, bytes_per_s: float | None) -> None:
        """Limit what the host sends, or lift the limit."""
        queue = (
            ["tbf", "rate", f"{bytes_per_s:.0f}bps", "burst", "128kb", "latency", "2s"] if bytes_per_s else ["pfifo"]
        )
        _run("tc", "-netns", self.name, "qdisc", "replace", "dev", "eth0", "root", *queue)


@contextlib.contextmanager
def make_hosts(count: int) -> Iterator[list[Host]]:
    if os.geteuid() or not shutil.which("ip"):
        sys.exit("error: test hosts need root and iproute2")
    switch = f"moesaic-{os.getpid()}"
    hosts = [Host(f"{switch}-{index}", f"{_SUBNET}.{index + 1}") for index in range(count)]
    with contextlib.ExitStack() as stack:
        for name in (switch, *(host.name for host in hosts)):
            _run("ip", "netns", "add", name)
            stack.callback(_run, "ip", "netns", "delete", name)
        _run("ip", "-netns", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for index, host in enumerate(hosts):
            port = ["port" + str(index), "up", "master", "bridge0"]
            _run("ip", "-netns", switch, "link", "add", *port, "type", "veth", "peer", "eth0", "netns", host.name)
            _run("ip", "-netns", host.name, "address", "add", f"{host.address}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                _run("ip", "-netns", host.name, "link", "set", interface, "up")
        yield hosts
