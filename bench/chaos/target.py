"""The detached cluster that a chaos run hurts, with a load on each of its routers."""

import contextlib
import re
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from bench.harness.checked_streams import Outages, Request, Streams, await_true
from bench.serving import Serving
from moesaic.protos.admin_pb2 import RouterStatus
from moesaic.router.client import Client, MoesaicError, StatusReply

_STOP_TIMEOUT_S = 90


@dataclass
class LoadedRouter:
    """A replacement keeps the id and the ports."""

    id: str
    http_address: str
    client: Client  # of this router alone
    streams: Streams
    outages: Outages = field(default_factory=Outages)


class Target(contextlib.ExitStack):
    def start(self, model: str, settings: Mapping[str, object], requests: Sequence[Sequence[Request]]) -> None:
        """With one router for each list of requests."""
        serving = self.enter_context(
            Serving(model, "--detach", settings={**settings, "router.replicas": len(requests)})
        )
        serving.process.wait()
        if not (found := re.search(r"Log: +(\S+) \(process (\d+)\)", serving.output)):
            raise RuntimeError(f"moesaic serve did not become ready:\n{serving.output}")
        self.log = Path(found[1])
        self.daemon = psutil.Process(int(found[2]))
        self.callback(self._stop)
        self._is_closing = threading.Event()
        with Client(serving.wait_until_ready().address) as first:
            statuses = first.status().routers
        self.routers = []
        for status, own in zip(statuses, requests, strict=True):
            client = self.enter_context(Client(status.grpc_address))
            self.routers.append(LoadedRouter(status.id, status.http_address, client, Streams(client, own, 0.2)))
        self._addresses = [status.grpc_address for status in statuses]
        self._spread_streams()
        self.callback(self._is_closing.set)

    @property
    def client(self) -> Client:
        """Of a router that is up. `kill_router` always leaves one."""
        return next(router.client for router in self.routers if not router.outages.is_down)

    def status(self) -> StatusReply:
        return self.client.status()

    def send(self, number: signal.Signals, pid: int) -> bool:
        """False if the process has gone. A status can be old, so an id may by now be another program's."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if pid and self.daemon in (process := psutil.Process(pid)).parents():
                process.send_signal(number)
                return True
        return False

    def freeze(self, pids: Sequence[int], seconds: float) -> bool:
        frozen = [pid for pid in pids if self.send(signal.SIGSTOP, pid)]
        try:
            time.sleep(seconds)
        finally:
            for pid in frozen:
                self.send(signal.SIGCONT, pid)
        return bool(frozen)

    def kill_router(self, status: RouterStatus) -> bool:
        """Only while all are up. HTTP requests to it are excused until its replacement reports that it is ready."""
        if any(router.outages.is_down for router in self.routers):
            return False
        [router] = [router for router in self.routers if router.id == status.id]
        router.outages.begin()
        is_killed = self.send(signal.SIGKILL, status.pid)
        threading.Thread(target=self._await_replacement, args=(router, status.pid), daemon=True).start()
        return is_killed

    def await_routers(self) -> None:
        await_true(lambda: not any(router.outages.is_down for router in self.routers))

    def _spread_streams(self) -> None:
        """Give each load a new client that begins with its own router, since a client stays with one that works."""
        for index, router in enumerate(self.routers):
            router.streams.client = self.enter_context(Client(self._addresses[index:] + self._addresses[:index]))

    def _await_replacement(self, router: LoadedRouter, old_pid: int) -> None:
        while not self._is_closing.wait(0.1):
            with contextlib.suppress(MoesaicError):
                status = router.client.status()
                if status.ready and any(own.id == router.id and own.pid != old_pid for own in status.routers):
                    self._spread_streams()
                    router.outages.end()
                    return

    def _stop(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.daemon.terminate()
            try:
                await_true(lambda: self.daemon.status() == psutil.STATUS_ZOMBIE, _STOP_TIMEOUT_S)
            finally:
                self.daemon.kill()
