"""The reconcile loop, which resizes groups and pools after every change, and tells processes what should be."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple, NoReturn

from moesaic.cluster.config.printing import as_yaml
from moesaic.cluster.controller.announcements import tell_attention_workers, tell_of_encoders, tell_routers
from moesaic.cluster.controller.expert_mover import keep_counting_rows
from moesaic.cluster.controller.group_supervisor import GroupSupervisor
from moesaic.cluster.controller.launcher import Launcher
from moesaic.cluster.controller.orders.running_config import running_config
from moesaic.cluster.controller.pool_resizing import resize_pools
from moesaic.cluster.controller.processes.waits import first_of, now_s
from moesaic.cluster.controller.rollouts.progress import advance
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Deployment, Stage
from moesaic.cluster.controller.state.groups import Worker
from moesaic.cluster.controller.state.health import cluster_status
from moesaic.cluster.controller.target_sizes import keep_autoscaling
from moesaic.cluster.controller.worker_replacement import WorkerSupervisor
from moesaic.cluster.controller.worker_startup import WorkerStartup
from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.errors import MoesaicError
from moesaic.protos.worker_pb2 import Vocabulary

_STATUS_RESTS = 5  # a large cluster's status is renewed only after this many times its `rest_s`


class _Supervisors(NamedTuple):
    """One deployment's supervisors."""

    workers: WorkerSupervisor
    groups: GroupSupervisor


class Reconciler:
    """The task that brings the cluster towards its wanted size after each change. It leaves all waiting to others."""

    def __init__(
        self,
        state: ClusterState,
        launcher: Launcher,
        fetch_vocabulary: Callable[[Deployment], Awaitable[Vocabulary]],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._state = state
        self._launcher = launcher
        self._fetch_vocabulary = fetch_vocabulary
        self._tasks = tasks
        self._supervisors: dict[Deployment, _Supervisors] = {}
        self._status = StatusReply()
        self._status_due_s = 0.0
        self._config_yaml = ""
        self._config_basis: object = None
        self._answers: list[dict[int, str]] = []  # to the routers' orders, when that status was made

    async def run(self) -> NoReturn:
        state = self._state
        while True:
            if not state.is_taking_over:
                self.run_round()
            await state.changes.next(after_s=state.rest_s)

    def run_round(self) -> None:
        state = self._state
        self.supervise_deployments()
        for deployment in state.by_traffic:  # so that those which serve get the free room first
            supervisors = self._supervisors[deployment]
            supervisors.groups.resize()
            resize_pools(state, supervisors.workers)
        advance(state)
        tell_routers(state, self._recent_status(), self._recent_config())
        tell_attention_workers(state)
        tell_of_encoders(state)
        state.changes.notify()

    def supervise_deployments(self) -> None:
        """Start the tasks of each deployment that has none yet. They end when it is removed."""
        deployments = self._state.deployments.values()
        self._supervisors = {own: self._supervisors.get(own) or self._supervise(own) for own in deployments}

    def give_up(self, worker: Worker, error: MoesaicError) -> None:
        for deployment, supervisors in self._supervisors.items():
            if worker in deployment.active_workers:
                supervisors.workers.give_up(worker, error)

    def _supervise(self, deployment: Deployment) -> _Supervisors:
        state = self._state
        tasks = self._tasks
        workers = WorkerSupervisor(WorkerStartup(state, deployment, self._launcher, self._fetch_vocabulary), tasks)
        groups = GroupSupervisor(state, self._launcher.store, workers, tasks)
        for pool in deployment.pools:
            for worker in pool.workers:
                tasks.create_task(workers.supervise(worker))
        for group in deployment.groups.values():
            tasks.create_task(groups.supervise(group))
        for task in (keep_counting_rows, *([keep_autoscaling] if deployment.config.autoscale.enabled else [])):
            is_stopping = state.changes.until(lambda: deployment.stage is Stage.STOPPING)
            tasks.create_task(first_of(task(state, deployment), is_stopping))
        return _Supervisors(workers, groups)

    def _recent_status(self) -> StatusReply:
        """An order's answer always comes with a status that shows its effect."""
        answers = [router.saved_answers for router in self._state.routers]
        if now_s() >= self._status_due_s or answers != self._answers:
            self._status = cluster_status(self._state)
            self._status_due_s = now_s() + _STATUS_RESTS * self._state.rest_s
            self._answers = answers
        return self._status

    def _recent_config(self) -> str:
        state = self._state
        basis = [
            state.router_settings.version,
            [(own.id, own.share, own.attention.standby) for own in state.by_traffic],
            [(target.wanted, target.min, target.max) for own in state.by_traffic for target in own.targets],
        ]
        if basis != self._config_basis:
            self._config_yaml = as_yaml(running_config(state))
            self._config_basis = basis
        return self._config_yaml
