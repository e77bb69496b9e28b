"""Opening a link. The caller sends its settings and transports, and the callee picks one or says why it cannot."""

from dataclasses import asdict

from moesaic.workers.exchange.terms import LinkEnd
from moesaic.workers.exchange.transports.gloo import GlooTransport
from moesaic.workers.exchange.transports.interface import CALLEE, CALLER, Transport
from moesaic.workers.exchange.transports.nccl import NcclTransport
from moesaic.workers.exchange.transports.shm import host_identity, join_unix_socket, offer_unix_socket
from moesaic.workers.exchange.transports.staged import StagedTransport
from moesaic.workers.exchange.transports.wire import LinkError, Wire


def offer(wire: Wire, end: LinkEnd, max_rows: int) -> Transport | None:
    """The caller's side. Returns the transport, or None if the callee will work in shared memory."""
    wire.send_note(terms=asdict(end.terms), max_rows=max_rows, transports=end.transports, host=host_identity())
    name = wire.receive_note()["transport"]
    if name == "shm":
        offer_unix_socket(wire, end.handshake_s)
        return None
    return _open(name, wire, CALLER, end)


def accept(wire: Wire, end: LinkEnd) -> tuple[Transport | None, int]:
    """The callee's side. Returns the transport (None for shared memory), and the most rows that a call will have."""
    offered = wire.receive_note()
    end.terms.check(offered["terms"])
    common = [name for name in offered["transports"] if name in end.transports]
    if not common:
        raise LinkError(f"no transport suits both ends: {offered['transports']} and {list(end.transports)}")
    usable = [name for name in common if name != "shm" or offered["host"] == host_identity()]
    if not usable:
        raise LinkError("exchange.link is shm, and the two workers are on different hosts")
    wire.send_note(transport=usable[0])
    if usable[0] == "shm":
        join_unix_socket(wire)
        return None, int(offered["max_rows"])
    return _open(usable[0], wire, CALLEE, end), int(offered["max_rows"])


def _open(name: str, wire: Wire, rank: int, end: LinkEnd) -> Transport:
    if name == "nccl":
        return NcclTransport(wire, rank, end.timeout_s, end.device)
    transport = GlooTransport(wire, rank, end.timeout_s)
    return StagedTransport(transport, end.device) if end.staged else transport
