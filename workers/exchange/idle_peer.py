"""An expert worker's links without any experts behind them, for measuring what the exchange itself costs."""

from moesaic.workers.exchange.link_server import LinkServer
from moesaic.workers.exchange.mailboxes.server import MailboxServer
from moesaic.workers.exchange.protocol.terms import LinkEnd


def start_idle_peer(host: str, end: LinkEnd) -> LinkServer:
    """It checks and answers every call, but leaves the outputs as they are."""
    mailboxes = None
    if end.has_mailboxes:
        mailboxes = MailboxServer(end, lambda layer, calls: None)
        mailboxes.native.compute_nothing()
    return LinkServer(host, end, lambda layer, rows, expert_ids, out: (0, 0), mailboxes)
