"""Giving a router the tokenizer of each deployment, and taking away those that are gone."""

from collections.abc import Awaitable, Callable
from typing import NoReturn

from moesaic.cluster.controller.processes.interfaces import Process, RouterApi
from moesaic.cluster.controller.processes.waits import START_TIMEOUT_S, answer_within, first_of
from moesaic.cluster.controller.rollouts.progress import fail_rollout
from moesaic.cluster.controller.state.cluster import ClusterState, ServingRouter
from moesaic.cluster.controller.state.deployment import Deployment, Stage
from moesaic.protos.contracts.router_report import RouterReport
from moesaic.protos.contracts.settings import DeploymentSettings
from moesaic.protos.errors import MoesaicError

Fetch = Callable[[Process, Deployment], Awaitable[DeploymentSettings]]  # brings its small files to the router's node


async def keep_deployments(state: ClusterState, router: ServingRouter, fetch: Fetch) -> NoReturn:
    """Raises if the router cannot load a deployment that serves. If it cannot load a new one, that one fails."""

    def wanted() -> dict[str, Deployment]:
        return {own.id: own for own in state.by_traffic}

    removed_since: RouterReport | None = None

    def unwanted() -> set[str]:
        """Its report also has any that it went on loading after the call was given up."""
        reported = router.report.deployments.keys() if router.report and router.report is not removed_since else ()
        return router.deployments.union(reported) - wanted().keys()

    while True:
        await state.changes.until(lambda: wanted().keys() - router.deployments or unwanted())
        if missing := [own for name, own in wanted().items() if name not in router.deployments]:
            await _add(state, router, missing[0], fetch)
            router.deployments.add(missing[0].id)  # even if it has failed or stopped, so that it is removed again
        else:
            gone, removed_since = unwanted(), router.report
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
    except MoesaicError as error:
        if deployment.has_served or deployment.stage is not Stage.STARTING:
            raise
        fail_rollout(state, str(error))
