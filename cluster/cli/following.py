"""Following the progress of an order. `Admin` has no call that waits for a change, so this asks again and again."""

import time
from collections.abc import Callable

from moesaic.cluster.user_io.terminal import say
from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.errors import DeadlineExceededError, UnavailableError
from moesaic.router.client import Client

_POLL_S = 0.2
_OUTAGE_S = 60  # for which a router that is being replaced may fail to answer


def follow(client: Client, progress: Callable[[StatusReply], list[str]]) -> StatusReply:
    """Print each new line of progress, and return the first status that has none."""
    shown: list[str] = []
    answered_s = time.monotonic()
    while True:
        try:
            status = client.status()
        except (UnavailableError, DeadlineExceededError):
            if time.monotonic() > answered_s + _OUTAGE_S:
                raise
        else:
            if status.routers:  # which a new router lacks until it has heard from the controller
                answered_s = time.monotonic()
                if not (lines := progress(status)):
                    return status
                if news := [line for line in lines if line not in shown]:
                    say("\n".join(news))
                shown = lines
        time.sleep(_POLL_S)
