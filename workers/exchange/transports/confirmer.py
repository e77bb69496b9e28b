"""Telling a link's other end which payloads were sent completely."""

import queue
import threading
from collections.abc import Callable

from moesaic.workers.exchange.protocol.wire import Header, Kind, Wire


class Confirmer:
    """A thread that waits until each payload has been sent and then confirms it, while the link's own work goes on."""

    def __init__(self, wire: Wire, on_failure: Callable[[Exception], None]) -> None:
        """`on_failure` must end the link."""
        self._wire = wire
        self._sends: queue.SimpleQueue[tuple[int, Callable[[], object]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(on_failure,), name="confirm sends", daemon=True)
        self._thread.start()

    def confirm(self, call_id: int, await_send: Callable[[], object]) -> None:
        self._sends.put((call_id, await_send))

    def close(self) -> None:
        """Call this only after the transport is aborted, since that ends the thread's wait."""
        self._sends.put(None)
        self._thread.join()

    def _run(self, on_failure: Callable[[Exception], None]) -> None:
        try:
            for call_id, await_send in iter(self._sends.get, None):
                await_send()
                self._wire.send(Header(Kind.SENT, call_id))
        except Exception as error:
            on_failure(error)
