"""Giving a router the tokenizer of each deployment, and taking away those that are gone."""

import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from moesaic.cluster.controller.processes.interfaces import Process, RouterApi
from moesaic.cluster.controller.processes.waits import START_TIMEOUT_S, answer_within, first_of, now_s
from moesaic.cluster.controller.rollouts.progress import fail_rollout
from moesaic.cluster.controller.state.cluster import ClusterState, ServingRouter
from moesaic.cluster.controller.state.deployment import Deployment, Stage
from moesaic.protos.contracts.router_report import RouterReport
from moesaic.protos.contracts.settings import DeploymentSettings
from moesaic.protos.errors import MoesaicError, UnavailableError
from moesaic.protos.process.logs import log_warning

logger = logging.getLogger(__name__)

_RETRY_S = 10.0

Fetch = Callable[[Process, Deployment], Awaitable[DeploymentSettings]]  # brings its small files to the router's node


async def keep_deployments(state: ClusterState, router: ServingRouter, fetch: Fetch) -> NoReturn:
    """Keep a router's deployments the same as the cluster's.

    If the router cannot load a new deployment, its rollout fails. One that has already served is tried again from time
    to time, and the router goes on with the others.
    """

    def wanted() -> dict[str, Deployment]:
        return {own.id: own for own in state.by_traffic}

    def missing() -> list[Deployment]:
        lacking = [own for own in state.by_traffic if own.id not in router.deployments]
        return [own for own in lacking if router.retry_at_s.get(own.id, 0) <= now_s()]

    removed_since: RouterReport | None = None

    def unwanted() -> set[str]:
        """The deployments to remove. The router's report also has any that it loaded after the call was given up."""
        reported = router.report.deployments.keys() if router.report and router.report is not removed_since else ()
        return router.deployments.union(reported) - wanted().keys()

    while True:
        await state.changes.until(lambda: missing() or unwanted())
        if lacking := missing():
            await _add(state, router, lacking[0], fetch)
        else:
            gone = unwanted()
            removed_since = router.report
            for name in sorted(gone):
                await router.process.call(RouterApi.remove_deployment, name)
            router.deployments -= gone
        state.changes.notify()


async def _add(state: ClusterState, router: ServingRouter, deployment: Deployment, fetch: Fetch) -> None:
    process = router.process

    async def add() -> None:
        settings = await fetch(process, deployment)
        await answer_within(process.name, process.call(RouterApi.add_deployment, settings), START_TIMEOUT_S)

    try:
        await first_of(add(), state.changes.until(lambda: deployment.stage is Stage.STOPPING))
        router.retry_at_s.pop(deployment.id, None)
    except MoesaicError as error:
        if deployment.stage is Stage.STARTING and not deployment.has_served:
            fail_rollout(state, str(error))
        elif deployment.stage is not Stage.STOPPING:
            if isinstance(error, UnavailableError) or not state.has_started:
                raise
            log_warning(logger, "router cannot load a deployment", deployment=deployment.id, reason=str(error))
            router.retry_at_s[deployment.id] = now_s() + _RETRY_S
            return
    router.deployments.add(deployment.id)  # even if it is stopping, so that it is removed again
