"""Test hosts on one machine: network namespaces, joined by a bridge that reaches nothing else. It needs root."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_SUBNET = "10.213.0"
OUTSIDE = f"{_SUBNET}.254"  # the address of the caller, if the hosts are reachable


def _run(*command: str) -> None:
    subprocess.run(command, check=True)


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    switch: str
    port: str  # on that switch

    def command(self, *arguments: str) -> list[str]:
        return ["ip", "netns", "exec", self.name, *arguments]

    def make_interface(self) -> None:
        """Its port starts outside the bridge. The hardware address is fixed, so that it lasts through `reset`."""
        hardware_address = f"02:00:00:00:00:{int(self.address.rpartition('.')[2]):02x}"
        peer = ["peer", "eth0", "address", hardware_address, "netns", self.name]
        _run("ip", "-netns", self.switch, "link", "add", self.port, "up", "type", "veth", *peer)
        _run("ip", "-netns", self.name, "address", "add", f"{self.address}/24", "dev", "eth0")
        for interface in ("lo", "eth0"):
            _run("ip", "-netns", self.name, "link", "set", interface, "up")

    def connect(self) -> None:
        _run("ip", "-netns", self.switch, "link", "set", self.port, "master", "bridge0")

    def reset(self) -> None:
        """Forget all connections without closing them, as a kernel that boots has. Call it while it is cut off."""
        _run("ip", "-netns", self.switch, "link", "delete", self.port)
        _run("ip", "netns", "delete", self.name)
        _run("ip", "netns", "add", self.name)
        self.make_interface()

    @contextlib.contextmanager
    def cut_off(self) -> Iterator[None]:
        """Its packets vanish, and nobody is told."""
        _run("ip", "-netns", self.switch, "link", "set", self.port, "nomaster")
        try:
            yield
        finally:
            self.connect()

    @contextlib.contextmanager
    def cut_from(self, other: "Host") -> Iterator[None]:
        """The same, but only between these two."""
        ports = [
            ["ip", "-netns", self.switch, "link", "set", host.port, "type", "bridge_slave"] for host in (self, other)
        ]
        for port in ports:
            _run(*port, "isolated", "on")
        try:
            yield
        finally:
            for port in ports:
                _run(*port, "isolated", "off")

    def end_processes(self) -> None:
        for pid in subprocess.check_output(["ip", "netns", "pids", self.name]).split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    def limit(self, bytes_per_s: float | None) -> None:
        """Limit what the host sends, or lift the limit."""
        queue = (
            ["tbf", "rate", f"{bytes_per_s:.0f}bps", "burst", "128kb", "latency", "2s"] if bytes_per_s else ["pfifo"]
        )
        _run("tc", "-netns", self.name, "qdisc", "replace", "dev", "eth0", "root", *queue)


@contextlib.contextmanager
def make_hosts(count: int, reachable: bool = False) -> Iterator[list[Host]]:
    """If they are `reachable`, the caller's own namespace joins them. That too must reach nothing else."""
    if os.geteuid() or not shutil.which("ip"):
        sys.exit("error: test hosts need root and iproute2")
    if reachable and len(Path("/proc/net/route").read_text().splitlines()) > 1:
        sys.exit("error: run this in a network namespace of its own, as `make test-cluster` does")
    switch = f"moesaic-{os.getpid()}"
    hosts = [Host(f"{switch}-{index}", f"{_SUBNET}.{index + 1}", switch, f"port{index}") for index in range(count)]
    with contextlib.ExitStack() as stack:
        for name in (switch, *(host.name for host in hosts)):
            _run("ip", "netns", "add", name)
            stack.callback(_run, "ip", "netns", "delete", name)
        _run("ip", "-netns", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for host in hosts:
            stack.callback(host.end_processes)
            host.make_interface()
            host.connect()
        if reachable:
            _run("ip", "link", "add", "outside", "up", "type", "veth", "peer", "outside", "netns", switch)
            stack.callback(_run, "ip", "link", "delete", "outside")
            _run("ip", "-netns", switch, "link", "set", "outside", "up", "master", "bridge0")
            _run("ip", "address", "add", f"{OUTSIDE}/24", "dev", "outside")
        yield hosts
