"""A relay on loopback that makes a TCP connection's round trip longer. Run as a module, it is that relay."""

import contextlib
import queue
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

from moesaic.protos.process.network import Address

_LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def relay_to(port: int, delay_s: float) -> Iterator[Address]:
    """Each direction is delayed by that much, and by the relay's own time."""
    command = [sys.executable, "-m", __name__, str(port), str(delay_s)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
        assert relay.stdout
        yield Address(_LOOPBACK, int(relay.stdout.readline()))


def round_trip_s(delay_s: float) -> float:
    """The median time of a byte's way there and back through such a relay."""
    times = []
    with (
        socket.create_server((_LOOPBACK, 0)) as server,
        relay_to(server.getsockname()[1], delay_s) as address,
        socket.create_connection(address) as near,
        server.accept()[0] as far,
    ):
        for _ in range(300):
            started_s = time.perf_counter()
            for sender, receiver in ((near, far), (far, near)):
                sender.send(b".")
                receiver.recv(1)
            times.append(time.perf_counter() - started_s)
    return statistics.median(times)


def _carry(source: socket.socket, target: socket.socket, delay_s: float) -> None:
    under_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def receive() -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                under_way.put((time.perf_counter() + delay_s, data))
        under_way.put((0, b""))

    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=receive, daemon=True).start()
    with contextlib.suppress(OSError):
        for due_s, data in iter(under_way.get, (0, b"")):
            if (left_s := due_s - time.perf_counter()) > 0:
                time.sleep(left_s)
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def _accept(server: socket.socket, port: int, delay_s: float) -> None:
    while True:
        near = server.accept()[0]
        far = socket.create_connection((_LOOPBACK, port))
        for ends in ((near, far), (far, near)):
            threading.Thread(target=_carry, args=(*ends, delay_s), daemon=True).start()


if __name__ == "__main__":
    listener = socket.create_server((_LOOPBACK, 0))
    threading.Thread(target=_accept, args=(listener, int(sys.argv[1]), float(sys.argv[2])), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()
