"""Telling a link's caller which replies were sent completely."""

import logging
import queue
import threading

from moesaic.protos.process.logs import log_warning
from moesaic.workers.exchange.protocol.wire import Header, Kind, Wire
from moesaic.workers.exchange.transports.interface import Transfer

logger = logging.getLogger(__name__)


class Confirmer:
    """A thread that waits until each reply has been sent and then confirms it, while the next call is computed."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._replies: queue.SimpleQueue[tuple[int, Transfer] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="confirm replies", daemon=True)
        self._thread.start()

    def confirm(self, call_id: int, reply: Transfer) -> None:
        self._replies.put((call_id, reply))

    def close(self) -> None:
        """Call this only after the transport is aborted, since that ends the thread's wait."""
        self._replies.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            for call_id, reply in iter(self._replies.get, None):
                reply.wait()
                self._wire.send(Header(Kind.SENT, call_id))
        except Exception as error:
            if not self._wire.wait_for_hang_up(0):
                log_warning(logger, "link closed", reason=str(error))
            self._wire.hang_up()
