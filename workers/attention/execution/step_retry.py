"""Running a step again when it has lost a link.

Nothing is committed before a step ends, and a second run writes the same bits to the same KV slots. So a step that is
cut short at any point just starts over, on the links that are left.
"""

import contextlib
import socket

from moesaic.protos.errors import StrandedError, UnavailableError
from moesaic.protos.process.network import Address
from moesaic.workers.attention.scheduling.step import ExpertsDiedError, Runner, StepOutput, StepPlan
from moesaic.workers.exchange.protocol.link import LinkLostError
from moesaic.workers.exchange.remote_experts import RemoteExperts

_PROBE_TIMEOUT_S = 0.1


class FailoverRunner:
    """A runner that repeats a step for as long as it loses links and has others left."""

    def __init__(self, runner: Runner, experts: RemoteExperts) -> None:
        self._runner = runner
        self._experts = experts

    def run(self, plan: StepPlan) -> StepOutput:
        """If the step cannot be finished, the error names the expert workers that died in it."""
        linked = {link.peer_id for link in self._experts.links}
        addresses = self._experts.addresses
        try:
            return self._run_until_done(plan)
        except StrandedError as error:
            dead = [name for name, address in addresses.items() if name in linked and _is_dead(address)]
            raise ExpertsDiedError(str(error), dead) from None

    def _run_until_done(self, plan: StepPlan) -> StepOutput:
        tries_left = 2 * len(self._experts.links) + 2  # lost links come back, and may be lost again
        unable: set[str] = set()
        while True:
            try:
                output = self._runner.run(plan)
                self._experts.confirm()
                return output
            except LinkLostError as error:
                links = self._experts.links
                tries_left -= 1
                with contextlib.suppress(StrandedError):
                    self._experts.apply_changes()  # it waits for the calls on the other links to end
                unable |= {link.peer_id for link in links if link.failed_in_call}
                if unable >= {link.peer_id for link in links}:  # as with a damaged checkpoint
                    raise UnavailableError(str(error)) from None
                if not tries_left:
                    raise StrandedError(f"its links keep failing: {error}") from None
            self._experts.apply_changes()


def _is_dead(address: Address) -> bool:
    """Whether a worker's process has ended.

    A dead process's port refuses connections, and a dying one's resets them. A frozen one's stays open.
    """
    try:
        with socket.create_connection(address, _PROBE_TIMEOUT_S) as connection:
            return not connection.recv(1)
    except OSError as error:
        return isinstance(error, ConnectionError)
