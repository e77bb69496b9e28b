"""What the callers of remote experts and of remote memory tables share: their peers, and who holds what."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from moesaic.protos.contracts.placement import Placement
from moesaic.protos.errors import StrandedError
from moesaic.protos.process.network import Address
from moesaic.workers.exchange.link_set import LinkSet
from moesaic.workers.exchange.protocol.link import Link
from moesaic.workers.exchange.protocol.terms import LinkEnd


class RemotePeers(ABC):
    """The expert workers that an attention worker calls, and the placement that says which of them holds what.

    Links and placements change on other threads. Calls follow a change only after the next `apply_changes`.
    """

    def __init__(
        self,
        peers: Mapping[str, Address],
        placement: Placement,
        end: LinkEnd,
        max_rows: int,
        on_change: Callable[[], None],
    ) -> None:
        """Opens a link to each peer, and fails if none opens. `on_change` asks for a call of `apply_changes`.

        The first such call is made here, so a subclass must be ready for it.
        """
        self.placement_version = 0
        self._end = end
        self._on_change = on_change
        self._is_stale = True
        self._link_set = LinkSet(end, max_rows, self._note_change)
        self.place(peers, placement)
        self._link_set.await_first_tries()
        try:
            self.apply_changes()
        except StrandedError:
            self.close()
            raise

    def place(self, peers: Mapping[str, Address], placement: Placement) -> None:
        self.addresses = peers
        self._placement = placement
        self._link_set.want(peers)
        self._note_change()

    @abstractmethod
    def apply_changes(self) -> None:
        """Begin to use the latest links and placement. Raises `StrandedError` while there is no link."""

    def close(self) -> None:
        self._link_set.close()

    def _note_change(self) -> None:
        self._is_stale = True
        self._on_change()

    def _routes(self, placement: Placement, links: Sequence[Link], layers: slice) -> list[list[int]]:
        """For each expert or section in these layers of the placement, the index of the link that serves it."""
        if not links:
            raise StrandedError(f"it reaches no expert worker: {self._link_set.trouble}")
        indices = {link.peer_id: index for index, link in enumerate(links)}
        near = {name for name, address in self.addresses.items() if address.host == self._end.host}
        routes = placement.routes(list(indices), near, self._end.turn, layers)
        return [[indices[name] for name in layer] for layer in routes]
