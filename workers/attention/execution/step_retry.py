"""Running a step again when it has lost a link.

Nothing is committed before a step ends, and a second run writes the same bits to the same KV slots. So a step that is
cut short at any point just starts over, on the links that are left.
"""

import contextlib

from moesaic.protos.errors import StrandedError, UnavailableError
from moesaic.protos.worker_pb2 import Progress
from moesaic.workers.attention.engine import Runner
from moesaic.workers.attention.scheduling.sequence import Chunk
from moesaic.workers.exchange.caller import LinkLostError
from moesaic.workers.exchange.remote_experts import RemoteExperts


class FailoverRunner:
    def __init__(self, runner: Runner, experts: RemoteExperts) -> None:
        self._runner, self._experts = runner, experts

    def run(self, chunks: list[Chunk]) -> list[Progress]:
        tries_left = 2 * len(self._experts.links) + 2  # lost links come back, and may be lost again
        unable: set[str] = set()
        while True:
            try:
                return self._runner.run(chunks)
            except LinkLostError as error:
                links, tries_left = self._experts.links, tries_left - 1
                with contextlib.suppress(StrandedError):
                    self._experts.settle()  # which hears the other links out
                unable |= {link.peer_id for link in links if link.failed_in_call}
                if unable >= {link.peer_id for link in links}:  # as with a damaged checkpoint
                    raise UnavailableError(str(error)) from None
                if not tries_left:
                    raise StrandedError(f"its links keep failing: {error}") from None
            self._experts.settle()
