"""An attention worker's links: one to each expert worker that it should know, opened again whenever it is lost."""

import logging
import threading
import time
from collections.abc import Callable, Mapping

from moesaic.protos.errors import UnavailableError
from moesaic.protos.process.back_off import PROVEN_AFTER_S, BackOff
from moesaic.protos.process.logs import log_warning
from moesaic.protos.process.network import Address
from moesaic.workers.exchange.handshake import await_answer, connect
from moesaic.workers.exchange.protocol.link import Link
from moesaic.workers.exchange.protocol.terms import LinkEnd

logger = logging.getLogger(__name__)


class LinkSet:
    """The links to a changing set of peers. Each peer has a thread that connects to it, so no step waits for that."""

    def __init__(self, end: LinkEnd, max_rows: int, on_change: Callable[[], None]) -> None:
        """`on_change` is called, on any thread, when a link has opened or ended."""
        self.peers: Mapping[str, Address] = {}
        self._end = end
        self._max_rows = max_rows
        self._on_change = on_change
        self._links: dict[str, Link] = {}
        self._failures: dict[str, str] = {}  # why each peer's last link ended or did not open
        self._has_thread: set[str] = set()
        self._changed = threading.Condition()
        self._connecting = threading.Lock()

    @property
    def trouble(self) -> str:
        with self._changed:
            return "; ".join(self._failures[name] for name in self.peers if name in self._failures) or "there is none"

    def want(self, peers: Mapping[str, Address]) -> None:
        """Connect to these peers. Links to any others stay open until `prune`."""
        with self._changed:
            self.peers = peers
            for name in peers.keys() - self._has_thread:
                self._has_thread.add(name)
                threading.Thread(
                    target=self._keep_connected, args=(name, peers[name]), name=f"connect {name}", daemon=True
                ).start()
            self._changed.notify_all()

    def await_first_tries(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.peers.keys() <= self._links.keys() | self._failures.keys())

    def links(self) -> list[Link]:
        with self._changed:
            return [self._links[name] for name in self.peers if name in self._links and not self._links[name].failure]

    def prune(self) -> None:
        with self._changed:
            unwanted = [link for name, link in self._links.items() if name not in self.peers]
        for link in unwanted:
            link.close()

    def close(self) -> None:
        self.want({})
        self.prune()

    def _keep_connected(self, name: str, address: Address) -> None:
        back_off = BackOff(first_s=0.25, longest_s=4.0)
        while True:
            started_s = time.monotonic()
            failure = self._hold_link(name, address)
            if time.monotonic() > started_s + PROVEN_AFTER_S:
                back_off.reset()
            with self._changed:
                self._failures[name] = failure
                self._changed.notify_all()
                if self._links.pop(name, None):
                    self._on_change()
                    if name in self.peers:
                        log_warning(logger, "link lost", peer=name, reason=failure)
                if self._changed.wait_for(lambda: name not in self.peers, back_off.next_pause_s()):
                    self._has_thread.remove(name)
                    del self._failures[name]
                    return

    def _hold_link(self, name: str, address: Address) -> str:
        """Open a link and wait until it ends. Returns why it ended, or why it did not open."""
        try:
            link = self._connect(name, address)
        except UnavailableError as error:
            return str(error)
        with self._changed:
            self._links[name] = link
            self._changed.notify_all()
            is_wanted = name in self.peers
        if not is_wanted:
            link.close()
        self._on_change()
        link.await_end()
        return str(link.failure)

    def _connect(self, name: str, address: Address) -> Link:
        """NCCL links open in turn, since communicators that are made at the same time on one GPU can deadlock."""
        if "nccl" not in self._end.transports:
            return connect(name, address, self._end, self._max_rows)
        await_answer(name, address, self._end)  # so that a frozen peer does not take a turn
        with self._connecting:
            return connect(name, address, self._end, self._max_rows)
