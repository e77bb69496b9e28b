"""The cluster's secret. It is never saved: a new controller asks the processes that have it."""

import secrets

from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.protos.contracts.settings import RouterSettings, WorkerSettings


class Keyring:
    """The source of the secret in a new process's settings. If no inherited process is left to tell it, it is new."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._secret = ""

    def learn_from(self, inherited: RouterSettings | WorkerSettings) -> None:
        self._secret = self._secret or inherited.secret

    async def secret(self) -> str:
        await self._state.changes.until(lambda: self._secret or not self._state.inherited)
        self._secret = self._secret or secrets.token_hex()
        return self._secret
