"""The steps that bring a new worker up."""

import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from moesaic.cluster.controller.launcher import Launcher
from moesaic.cluster.controller.processes.interfaces import (
    AttentionWorkerApi,
    EncoderWorkerApi,
    ExpertWorkerApi,
    HostApi,
    Process,
)
from moesaic.cluster.controller.processes.waits import first_of, now_s, watch_progress
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.deployment import Deployment, Stage
from moesaic.cluster.controller.state.groups import Group, Worker
from moesaic.cluster.policies.worker_states import Event, State
from moesaic.protos.contracts.grammar_vocabulary import LARGE_VOCABULARY
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import WorkerInfo, WorkerSettings
from moesaic.protos.errors import ConfigError
from moesaic.protos.process.logs import log_event, log_warning
from moesaic.protos.worker_pb2 import Vocabulary

logger = logging.getLogger(__name__)


@dataclass
class WorkerStartup:
    """The procedure that starts a worker. It raises `MoesaicError` if the worker must be given up."""

    state: ClusterState
    deployment: Deployment
    launcher: Launcher
    fetch_vocabulary: Callable[[Deployment], Awaitable[Vocabulary]]

    async def start(self, worker: Worker) -> Process:
        worker.process, worker.pid = await self.launcher.start(worker.id, worker.layout.node, worker.layout.need)
        await first_of(self._load(worker, worker.process), watch_progress(worker.process))
        return worker.process

    async def _load(self, worker: Worker, process: Process) -> None:
        state = self.state
        if worker.layout.need.numa:
            worker.binding, refusal = await process.call(HostApi.bind, worker.layout.need.numa)
            if refusal:
                log_warning(logger, "worker is not fully bound to its NUMA nodes", worker=worker.id, reason=refusal)
        self._show(worker, "waiting for the routers")  # so that a port that is taken is reported before a long load
        await state.changes.until(lambda: state.has_started or all(slot.has_ports for slot in state.router_slots))
        self._show(worker, "fetching the checkpoint")
        folder = await self.launcher.fetch_checkpoint(process, self.deployment.config.model, worker.layout.settings)
        self._show(worker, "waiting for the cluster's secret")
        settings = replace(worker.layout.settings, folder=folder, secret=await self.launcher.keyring.secret())
        if worker.layout.need.role == Role.EXPERT:
            share = self.deployment.group_of(worker).placement.held_by(worker.id)  # empty once the cluster runs
            creation = process.create(state.config.log, ExpertWorkerApi, settings, share)
            info = await self._await_creation(worker, process, creation)
        elif worker.layout.need.role == Role.ENCODER:
            assert self.deployment.settings.images
            creation = process.create(state.config.log, EncoderWorkerApi, settings, self.deployment.settings.images)
            info = await self._await_creation(worker, process, creation)
        else:
            info = await self._create_attention_worker(worker, process, settings)
        worker.measured = info.status
        worker.address = info.address
        worker.apply(Event.LOADED)
        if state.has_started:
            log_event(logger, "worker started", worker=worker.id, node=worker.layout.node.host)
        state.changes.notify()

    async def _create_attention_worker(self, worker: Worker, process: Process, settings: WorkerSettings) -> WorkerInfo:
        state = self.state
        deployment = self.deployment
        group = deployment.group_of(worker)
        speculation = deployment.layout.attention.speculation
        if folder := speculation.draft_folder:
            self._show(worker, "fetching the draft model")
            files = list(speculation.draft_files)
            folder = await self.launcher.fetch_folder(process, speculation.draft_source, folder, True, files)
        vocabulary = None
        if deployment.settings.vocab_size > LARGE_VOCABULARY:
            self._show(worker, "waiting for a router's vocabulary")
            vocabulary = await self.fetch_vocabulary(deployment)
        self._show(worker, "waiting for an expert worker")
        await state.changes.until(lambda: group.is_placement_saved and self._are_experts_up(group))
        placement = group.placement
        experts = group.expert_addresses()
        attention = replace(deployment.layout.attention, speculation=replace(speculation, draft_folder=folder))
        attention = replace(attention, kv_cache_bytes=worker.layout.small_kv_cache_bytes or attention.kv_cache_bytes)
        creation = process.create(
            state.config.log, AttentionWorkerApi, settings, attention, experts, placement, vocabulary
        )
        info = await self._await_creation(worker, process, creation)
        while placement is not group.placement:  # a move does not wait for a worker that is loading
            await state.changes.until(lambda: group.is_placement_saved)
            placement = group.placement
            await process.call(AttentionWorkerApi.place, group.expert_addresses(), placement)
        return info

    async def _await_creation(self, worker: Worker, process: Process, call: Coroutine[Any, Any, None]) -> WorkerInfo:
        self._show(worker, "loading the weights")
        await first_of(call, watch_progress(process, worker.activity, self.state.config.stall_timeout_s))
        info: WorkerInfo = await process.call(HostApi.info)
        role = worker.layout.need.role
        target = self.deployment.attention if role.attends else self.deployment.pool_of(worker).target
        target.kernels = target.kernels or info.status.kernels
        if (kernels := info.status.kernels) != target.kernels:
            advice = "use one kind of GPU, or set 'kernels' to a set that all the processors run"
            if role is Role.ENCODER:
                advice = "use nodes that are alike, or set encoder.workers to 0 to serve only text"
            raise ConfigError(
                f"a pool needs one kernel set to give the same bits, but {worker.id} has {kernels} and others have"
                f" {target.kernels}: {advice}"
            )
        worker.has_loaded = True
        worker.loaded_s = now_s()
        await self.launcher.store.save()  # before it gets work, or a successor would kill it as unfinished
        return info

    def _are_experts_up(self, group: Group) -> bool:
        if self.deployment.is_colocated:
            return True
        is_new = not self.state.has_started or self.deployment.stage is Stage.STARTING
        are_awaited = is_new and group.experts.in_state(State.STARTING)
        return bool(group.placement.worker_ids and not are_awaited and group.expert_addresses())

    def _show(self, worker: Worker, activity: str) -> None:
        worker.activity = activity
        self.state.changes.notify()
