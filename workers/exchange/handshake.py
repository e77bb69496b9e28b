"""Opening a link: the caller offers its terms and transports, and the callee picks one or says why not."""

from dataclasses import asdict

from moesaic.workers.exchange.gloo import GlooTransport
from moesaic.workers.exchange.nccl import NcclTransport
from moesaic.workers.exchange.staged import StagedTransport
from moesaic.workers.exchange.terms import LinkEnd
from moesaic.workers.exchange.transport import CALLEE, CALLER, Transport
from moesaic.workers.exchange.wire import LinkError, Wire


def offer(wire: Wire, end: LinkEnd, max_rows: int) -> Transport:
    wire.send_note(terms=asdict(end.terms), max_rows=max_rows, transports=end.transports)
    return _open(wire.receive_note()["transport"], wire, CALLER, end)


def accept(wire: Wire, end: LinkEnd) -> tuple[Transport, int]:
    """The transport, and the most rows that a call will have."""
    offered = wire.receive_note()
    end.terms.check(offered["terms"])
    if not (common := [name for name in offered["transports"] if name in end.transports]):
        raise LinkError(f"no transport suits both ends: {offered['transports']} and {list(end.transports)}")
    wire.send_note(transport=common[0])
    return _open(common[0], wire, CALLEE, end), int(offered["max_rows"])


def _open(name: str, wire: Wire, rank: int, end: LinkEnd) -> Transport:
    if name == "nccl":
        return NcclTransport(wire, rank, end.timeout_s, end.device)
    transport = GlooTransport(wire, rank, end.timeout_s)
    return StagedTransport(transport, end.device) if end.staged else transport
