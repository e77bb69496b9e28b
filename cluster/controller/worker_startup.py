"""The steps that bring a worker up: starting a new one, or adopting one that an earlier controller started."""

import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from moesaic.cluster.controller.keyring import Keyring
from moesaic.cluster.controller.processes.control_api import AttentionWorkerApi, ExpertWorkerApi, WorkerApi
from moesaic.cluster.controller.processes.heartbeats import (
    START_TIMEOUT_S,
    SilenceError,
    answer_within,
    check_version,
    fetch_checkpoint,
    watch_process,
    watch_progress,
)
from moesaic.cluster.controller.processes.runtime_interface import Process, Runtime
from moesaic.cluster.controller.processes.waits import first_of, now_s
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.records import Worker
from moesaic.cluster.controller.state.store import StateStore
from moesaic.cluster.policies.worker_states import Event, State
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.contracts.grammar_vocabulary import LARGE_VOCABULARY
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import WorkerInfo, WorkerSettings
from moesaic.protos.errors import ConfigError
from moesaic.protos.process.logs import log_event
from moesaic.protos.worker_pb2 import Vocabulary

logger = logging.getLogger(__name__)


@dataclass
class WorkerStartup:
    """The procedures that start and adopt workers. They raise `MoesaicError` if the worker must be given up."""

    state: ClusterState
    runtime: Runtime
    store: StateStore
    keyring: Keyring
    fetch_vocabulary: Callable[[], Awaitable[Vocabulary]]

    async def start(self, worker: Worker) -> Process:
        need = worker.layout.need
        node = worker.layout.node
        await self.store.save()  # so that a successor knows of the process
        process = self.runtime.start(worker.id, self.state.epoch, node, need)
        worker.process = process
        try:
            worker.pid = await answer_within(worker.id, process.pid(), START_TIMEOUT_S)
        except SilenceError:
            raise ConfigError(
                f"Ray did not start {worker.id} within {START_TIMEOUT_S} s: it needs {format_size(need.memory_bytes)}"
                f" of memory{' and a GPU' if need.gpus else ''} on {node.host}, which other jobs may hold"
            ) from None
        await self.store.save()  # which raises if a successor may have looked for the process before it was there
        await first_of(self._load(worker, process), watch_process(worker.id, process))
        return process

    async def adopt(self, worker: Worker, process: Process) -> None:
        """Ask an inherited worker for all that is not saved."""
        info = await process.info(WorkerInfo)
        assert info
        self.keyring.learn_from(await process.settings())
        worker.pid = await process.pid()
        worker.measured = await process.call(WorkerApi.measure)
        worker.address = info.address
        worker.is_inherited = False
        worker.is_silent = False
        self.state.changes.notify()

    async def _load(self, worker: Worker, process: Process) -> None:
        state = self.state
        await check_version(worker.id, process, worker.layout.node.host)
        self._show(worker, "waiting for the routers")  # so that a port that is taken is reported before a long load
        await state.changes.until(lambda: state.has_started or all(slot.has_ports for slot in state.router_slots))
        self._show(worker, "fetching the checkpoint")
        folder = await fetch_checkpoint(worker.id, process, state.config, worker.layout.settings)
        self._show(worker, "waiting for the cluster's secret")
        settings = await self.keyring.for_worker(replace(worker.layout.settings, folder=folder))
        create = {Role.ATTENTION: self._create_attention_worker, Role.EXPERT: self._create_expert_worker}
        info = await create[worker.layout.need.role](worker, process, settings)
        worker.measured = info.status
        worker.address = info.address
        worker.loaded_s = now_s()
        worker.apply(Event.LOADED)
        if state.has_started:
            log_event(logger, "worker started", worker=worker.id, node=worker.layout.node.host)
        state.changes.notify()

    async def _create_expert_worker(self, worker: Worker, process: Process, settings: WorkerSettings) -> WorkerInfo:
        """A worker that joins a running cluster starts with no share."""
        share = self.state.deployment.placement.held_by(worker.id)
        creation = process.create(self.state.config.log, ExpertWorkerApi, settings, share)
        return await self._await_creation(worker, process, creation)

    async def _create_attention_worker(self, worker: Worker, process: Process, settings: WorkerSettings) -> WorkerInfo:
        state = self.state
        deployment = state.deployment
        vocabulary = None
        if deployment.layout.router.deployment.vocab_size > LARGE_VOCABULARY:
            self._show(worker, "waiting for a router's vocabulary")
            vocabulary = await self.fetch_vocabulary()
        self._show(worker, "waiting for an expert worker")
        await state.changes.until(lambda: deployment.is_placement_saved and self._are_experts_up())
        placement = deployment.placement
        experts = deployment.expert_addresses()
        creation = process.create(
            state.config.log, AttentionWorkerApi, settings, deployment.layout.attention, experts, placement, vocabulary
        )
        info = await self._await_creation(worker, process, creation)
        while placement is not deployment.placement:  # a move does not wait for a worker that is loading
            await state.changes.until(lambda: deployment.is_placement_saved)
            placement = deployment.placement
            await process.call(AttentionWorkerApi.place, deployment.expert_addresses(), placement)
        return info

    async def _await_creation(
        self, worker: Worker, process: Process, creation: Coroutine[Any, Any, None]
    ) -> WorkerInfo:
        self._show(worker, "loading the weights")
        await first_of(creation, watch_progress(worker.id, process, worker.activity, self.state.config.stall_timeout_s))
        info = await process.info(WorkerInfo)
        assert info
        self._check_kernels(worker, info)
        worker.has_loaded = True
        await self.store.save()  # before it gets work, or a successor would kill it as unfinished
        return info

    def _are_experts_up(self) -> bool:
        deployment = self.state.deployment
        if deployment.is_colocated:
            return True
        are_awaited = not self.state.has_started and deployment.experts.in_state(State.STARTING)
        return bool(deployment.expert_addresses()) and not are_awaited

    def _check_kernels(self, worker: Worker, info: WorkerInfo) -> None:
        pool = self.state.deployment.pool_of(worker)
        pool.kernels = pool.kernels or info.status.kernels
        if info.status.kernels != pool.kernels:
            raise ConfigError(
                f"a pool needs one kernel set to give the same bits, but {worker.id} has {info.status.kernels} and"
                f" others have {pool.kernels}: use one kind of GPU, or set 'kernels' to a set that all the processors"
                " run"
            )

    def _show(self, worker: Worker, activity: str) -> None:
        worker.activity = activity
        self.state.changes.notify()
