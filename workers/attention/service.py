"""The gRPC server through which routers reach an engine."""

import hmac
import logging
import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from moesaic.protos.process.network import SECRET_KEY, SERVER_OPTIONS, Address
from moesaic.protos.process.silence import SilenceTimer, heartbeat_interval_s
from moesaic.protos.worker_pb2 import Command, Empty, Report
from moesaic.protos.worker_pb2_grpc import AttentionWorkerServicer, add_AttentionWorkerServicer_to_server
from moesaic.workers.attention.engine import Engine
from moesaic.workers.attention.session import Session

logger = logging.getLogger(__name__)

_MAX_ROUTERS = 32
_PATIENCE = 8  # how many timeouts a silent router is given while its unread reports hold up no step


class EngineService(AttentionWorkerServicer):
    """Serves one stream for each router: commands come in, and reports and heartbeats go out."""

    def __init__(self, engine: Engine, host: str, peer_timeout_s: float, secret: str) -> None:
        self._secret = secret.encode()
        self._engine = engine
        self._timeout_s = peer_timeout_s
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
        silence = SilenceTimer(self._timeout_s)
        threading.Thread(
            target=self._read, args=(commands, context, session, silence), name="commands", daemon=True
        ).start()
        threading.Thread(target=self._watch, args=(context, session, silence), name="watch router", daemon=True).start()
        while context.is_active():
            try:
                report = session.reports.get(timeout=self._heartbeat_s)
            except queue.Empty:  # from this thread, so that a long step does not look like death
                report = self._engine.heartbeat()
            yield report
            if report.failure:
                return

    def Probe(self, request: Empty, context: grpc.ServicerContext) -> Empty:
        return Empty()

    def _watch(self, context: grpc.ServicerContext, session: Session, silence: SilenceTimer) -> None:
        """End the stream of a router that is frozen or cut off, which frees its jobs."""
        while context.is_active():
            time.sleep(silence.tick_s)
            silence.tick()
            if silence.silent_s > self._timeout_s * (1 if session.is_behind else _PATIENCE):
                context.cancel()

    def _read(
        self, commands: Iterator[Command], context: grpc.ServicerContext, session: Session, silence: SilenceTimer
    ) -> None:
        try:
            for command in commands:
                silence.hear()
                self._engine.submit(session, command)
        except grpc.RpcError:
            pass
        except Exception:  # heartbeats would go on, and later jobs hang
            logger.exception("A router's command could not be read")
            context.cancel()
        self._engine.leave(session)
