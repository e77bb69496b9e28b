"""Running a step again when it has lost a link.

Nothing is committed before a step ends, and a second run writes the same bits to the same KV slots. So a step that is
cut short at any point just starts over, on the links that are left.
"""

import contextlib

from moesaic.protos.errors import StrandedError, UnavailableError
from moesaic.workers.attention.scheduling.step import Runner, StepOutput, StepPlan
from moesaic.workers.exchange.caller import LinkLostError
from moesaic.workers.exchange.remote_experts import RemoteExperts


class FailoverRunner:
    """A runner that repeats a step for as long as it loses links and has others left."""

    def __init__(self, runner: Runner, experts: RemoteExperts) -> None:
        self._runner = runner
        self._experts = experts

    def run(self, plan: StepPlan) -> StepOutput:
        tries_left = 2 * len(self._experts.links) + 2  # lost links come back, and may be lost again
        unable: set[str] = set()
        while True:
            try:
                return self._runner.run(plan)
            except LinkLostError as error:
                links = self._experts.links
                tries_left -= 1
                with contextlib.suppress(StrandedError):
                    self._experts.settle()  # it waits for the calls on the other links to end
                unable |= {link.peer_id for link in links if link.failed_in_call}
                if unable >= {link.peer_id for link in links}:  # as with a damaged checkpoint
                    raise UnavailableError(str(error)) from None
                if not tries_left:
                    raise StrandedError(f"its links keep failing: {error}") from None
            self._experts.settle()
