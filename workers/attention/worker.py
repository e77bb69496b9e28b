"""An attention worker, put together from its parts."""

import hashlib
from collections.abc import Mapping

from moesaic.protos.admin_pb2 import WorkerStatus
from moesaic.protos.contracts.grammar_vocabulary import build_early
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.contracts.settings import STUCK_AFTER_S, AttentionSettings, WorkerInfo, WorkerSettings
from moesaic.protos.errors import UnavailableError
from moesaic.protos.process.network import Address
from moesaic.protos.version import __version__
from moesaic.protos.worker_pb2 import Vocabulary
from moesaic.workers.attention.cache.manager import CacheManager
from moesaic.workers.attention.engine import Engine
from moesaic.workers.attention.execution.build_runner import build_runner
from moesaic.workers.attention.execution.run_ahead import RunAheadRunner
from moesaic.workers.attention.execution.step_retry import FailoverRunner
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.service import EngineService
from moesaic.workers.device import explain_gpu_oom, measure_device, open_model_and_kernels
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.exchange.remote_experts import RemoteExperts
from moesaic.workers.exchange.timeline import Timeline
from moesaic.workers.experts.local_experts import LocalExperts
from moesaic.workers.experts.store.interface import budgets_on
from moesaic.workers.footprint import attention_room
from moesaic.workers.models.decoder import Decoder


def _system_fingerprint(settings: WorkerSettings, kernel_sets: set[str]) -> str:
    """A hash of all that decides a token's bits, and of nothing else, such as the number of workers."""
    parts = __version__, settings.fingerprint, settings.dtype, settings.link_format, sorted(kernel_sets)
    return f"fp_{hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}"


class AttentionWorker:
    """Serves routers with a model whose experts are in expert workers, or in this process."""

    @explain_gpu_oom()
    def __init__(
        self,
        settings: WorkerSettings,
        attention: AttentionSettings,
        expert_workers: Mapping[str, Address],
        placement: Placement,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        """Loads the model and starts to serve. With no `expert_workers`, it loads the experts too."""
        if vocabulary:  # before any peer listens for heartbeats
            build_early(vocabulary)
        model, kernels = open_model_and_kernels(settings)
        decoder = Decoder(model, kernels, attention.max_model_len)
        self._device = kernels.device
        timeline = Timeline(settings.id)
        self._engine = engine = Engine(timeline, attention.max_jobs)

        max_rows = attention.max_batch_tokens
        end = LinkEnd.of(model, settings, kernels)
        self._experts: LocalExperts | RemoteExperts
        if expert_workers:
            self._experts = RemoteExperts(expert_workers, placement, end, kernels, max_rows, engine.wake, timeline)
        else:
            budgets = budgets_on(kernels.device, settings, attention_room(model.spec, attention))
            self._experts = LocalExperts(model, kernels, max_rows, budgets)
        runner = build_runner(decoder, self._experts, attention, timeline, engine.on_launch)
        if isinstance(runner, RunAheadRunner):
            runner.promise_next = engine.promise_next
        linked = self._experts.links if isinstance(self._experts, RemoteExperts) else []
        engine.system_fingerprint = _system_fingerprint(settings, {kernels.name, *(link.kernels for link in linked)})
        cache = runner.forward.cache
        manager = CacheManager(cache.blocks, model.spec.cache)
        scheduler = Scheduler(manager, max_rows, cache.max_running, attention.prefix_cache)
        if isinstance(self._experts, LocalExperts):
            self._experts.store.forget_calls()
            engine.start(scheduler, runner)
        else:
            engine.start(scheduler, FailoverRunner(runner, self._experts), self._experts.apply_changes)

        self._service = EngineService(engine, settings.host, settings.peer_timeout_s, settings.secret)
        self._status = WorkerStatus(
            kernels=kernels.name,
            experts=0 if expert_workers else model.spec.moe_layer_count * model.spec.experts,
            kv_cache_bytes=cache.size_bytes,
        )
        self.info = WorkerInfo(self._service.address, self.measure())

    def place(self, expert_workers: Mapping[str, Address], placement: Placement) -> None:
        """Use these expert workers and this placement. It returns at once, and takes effect between two steps."""
        assert isinstance(self._experts, RemoteExperts)
        self._experts.place(expert_workers, placement)

    def take_load(self) -> list[list[int]]:
        assert isinstance(self._experts, LocalExperts)
        return self._experts.take_load()

    def measure(self) -> WorkerStatus:
        """The fields of the status that only the worker knows. Raises if it can serve no more."""
        if failure := self._engine.failure:
            raise UnavailableError(failure)
        if self._engine.stalled_s > 2 * STUCK_AFTER_S:  # later than a stuck expert worker would be replaced
            raise UnavailableError(f"it has been stuck in one layer for {self._engine.stalled_s:.0f} s")
        status = measure_device(self._device)
        status.MergeFrom(self._status)
        if isinstance(self._experts, LocalExperts):
            status.MergeFrom(WorkerStatus(tiers=self._experts.store.measure() if status.experts else {}))
        else:
            status.links.update({link.peer_id: link.description for link in self._experts.links if not link.failure})
            status.placement_version = self._experts.placement_version
        return status

    def close(self) -> None:
        self._engine.close()
        self._service.close()
        self._experts.close()
