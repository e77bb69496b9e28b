"""Telling an expert worker that died during a step from one that is frozen or cut off."""

import socket
from collections.abc import Mapping

from moesaic.protos.errors import StrandedError
from moesaic.protos.process.network import Address
from moesaic.workers.attention.scheduling.step import ExpertsDiedError, Runner, StepOutput, StepPlan
from moesaic.workers.exchange.remote_experts import RemoteExperts

_PROBE_TIMEOUT_S = 0.1


class ExpertDeathDetector:
    """A runner that names the expert workers that died in a step which could not be finished."""

    def __init__(self, runner: Runner, experts: RemoteExperts, addresses: Mapping[str, Address]) -> None:
        self.addresses = addresses
        self._runner = runner
        self._experts = experts

    def run(self, plan: StepPlan) -> StepOutput:
        links = self._experts.links
        addresses = self.addresses
        try:
            return self._runner.run(plan)
        except StrandedError as error:
            names = [link.peer_id for link in links if link.peer_id in addresses]
            raise ExpertsDiedError(str(error), [name for name in names if _is_dead(addresses[name])]) from None


def _is_dead(address: Address) -> bool:
    """A dead process's port refuses connections, and a dying one's resets them. A frozen one's stays open."""
    try:
        with socket.create_connection(address, _PROBE_TIMEOUT_S) as connection:
            return not connection.recv(1)
    except OSError as error:
        return isinstance(error, ConnectionError)
