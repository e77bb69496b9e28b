"""The gRPC server through which routers reach an engine."""

import hmac
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from moesaic.protos.network import SECRET_KEY, SERVER_OPTIONS, Address
from moesaic.protos.settings import heartbeat_interval_s
from moesaic.protos.worker_pb2 import Command, Report
from moesaic.protos.worker_pb2_grpc import AttentionWorkerServicer, add_AttentionWorkerServicer_to_server
from moesaic.workers.attention.engine import Engine, Session

_MAX_ROUTERS = 32


class EngineService(AttentionWorkerServicer):
    def __init__(self, engine: Engine, host: str, peer_timeout_s: float, secret: str) -> None:
        self._secret = secret.encode()
        self._engine = engine
        self._heartbeat_s = heartbeat_interval_s(peer_timeout_s)
        self._server = grpc.server(
            ThreadPoolExecutor(_MAX_ROUTERS), options=SERVER_OPTIONS, maximum_concurrent_rpcs=_MAX_ROUTERS
        )
        add_AttentionWorkerServicer_to_server(self, self._server)
        self.address = Address(host, self._server.add_insecure_port(str(Address(host, 0))))
        self._server.start()

    def close(self) -> None:
        self._server.stop(grace=None).wait()

    def Run(self, commands: Iterator[Command], context: grpc.ServicerContext) -> Iterator[Report]:
        shown = str(dict(context.invocation_metadata()).get(SECRET_KEY, ""))
        if not hmac.compare_digest(shown.encode(), self._secret):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "a worker serves only its own cluster's routers")
        session = self._engine.open()
        threading.Thread(target=self._read, args=(commands, session), name="commands", daemon=True).start()
        while context.is_active():
            try:
                report = session.reports.get(timeout=self._heartbeat_s)
            except queue.Empty:  # from this thread, so that a long step does not look like death
                report = Report(load=self._engine.load, failure=self._engine.failure)
            yield report
            if report.failure:
                return

    def _read(self, commands: Iterator[Command], session: Session) -> None:
        try:
            for command in commands:
                self._engine.submit(session, command)
        except grpc.RpcError:
            pass
        except Exception as error:  # heartbeats would go on, and later jobs hang
            session.reports.put(Report(failure=f"it could not read a command: {type(error).__name__}: {error}"))
        self._engine.leave(session)
