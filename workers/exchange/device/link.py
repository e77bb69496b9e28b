"""The attention worker's end of an `ipc` link. Its socket carries only heartbeats and errors."""

import torch

from moesaic.protos.contracts.settings import MAX_MICRO_BATCHES
from moesaic.workers.exchange.device.outbox import trade_outboxes
from moesaic.workers.exchange.protocol.buffers import RequestBuffer
from moesaic.workers.exchange.protocol.link import Link
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.exchange.protocol.wire import Wire
from moesaic.workers.kernels.memory import host_word


class IpcLink(Link):
    """A link whose calls go from GPU to GPU with no host in between. Python only watches it."""

    description = "ipc"

    def __init__(self, peer_id: str, wire: Wire, end: LinkEnd, max_rows: int) -> None:
        self.outbox, self.peers_outbox = trade_outboxes(wire, end.terms.payloads, max_rows, end.device, is_caller=True)
        self.requests = [RequestBuffer(end.terms, self.outbox.payload(slot), 0) for slot in range(MAX_MICRO_BATCHES)]
        self.is_lost: torch.Tensor = host_word(end.device)  # a kernel that waits for this peer reads it
        super().__init__(peer_id, wire, end.timeout_s)

    def await_release(self) -> bool:
        return True

    def _shut_down(self, failure: str) -> None:
        self.is_lost.fill_(1)
        self._wire.close()
