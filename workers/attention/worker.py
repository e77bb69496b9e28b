"""An attention worker, put together from its parts."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

from moesaic.protos.admin_pb2 import WorkerStatus
from moesaic.protos.contracts.grammar_vocabulary import build_early
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.contracts.settings import STUCK_AFTER_S, AttentionSettings, WorkerInfo, WorkerSettings
from moesaic.protos.errors import UnavailableError
from moesaic.protos.process.network import Address
from moesaic.protos.version import __version__
from moesaic.protos.worker_pb2 import Vocabulary
from moesaic.workers.attention.cache.manager import CacheManager
from moesaic.workers.attention.encoding.encoders import Encoders
from moesaic.workers.attention.encoding.fetcher import ImageFetcher
from moesaic.workers.attention.engine import Engine
from moesaic.workers.attention.execution.build_runner import build_runner
from moesaic.workers.attention.execution.run_ahead import RunAheadRunner
from moesaic.workers.attention.execution.step_retry import FailoverRunner
from moesaic.workers.attention.kv_tiers.tiers import KvTiers
from moesaic.workers.attention.long_prompts import LongPrompts
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.service import EngineService
from moesaic.workers.attention.speculation.drafting_model import DraftingModel, build_speculator
from moesaic.workers.dense.opening import open_ring
from moesaic.workers.device import explain_gpu_oom, measure_device, open_model_and_kernels
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.exchange.remote_experts import RemoteExperts
from moesaic.workers.exchange.timeline import Timeline
from moesaic.workers.experts.local_experts import LocalExperts
from moesaic.workers.experts.store.interface import budgets_on
from moesaic.workers.footprint import attention_room
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.tables.opening import LocalTables
from moesaic.workers.tables.remote import RemoteRows

# Raise a kernel set's number when its bits change within a release.
_KERNEL_REVISIONS = {"amx": 3}


def _what_decides_bits(
    spec: ModelSpec, settings: WorkerSettings, attention: AttentionSettings, kernel_sets: set[str]
) -> object:
    """All that decides a token's bits, and nothing else, such as the number of workers."""
    kernels = [(name, _KERNEL_REVISIONS.get(name.partition(" ")[0], 1)) for name in sorted(kernel_sets)]
    parts = __version__, settings.fingerprint, settings.dtype, attention.kv_dtype, settings.link_format, kernels
    is_short = any(rope.is_short(attention.max_model_len) for rope in spec.ropes)
    return *parts, *filter(None, ("short RoPE" if is_short else "", attention.encoding))


class AttentionWorker:
    """Serves routers with a model whose experts and memory tables are in expert workers, or in this process."""

    @explain_gpu_oom()
    def __init__(
        self,
        settings: WorkerSettings,
        attention: AttentionSettings,
        expert_workers: Mapping[str, Address],
        placement: Placement,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        """Loads the model and starts to serve. With no `expert_workers`, it has the experts and tables too."""
        if vocabulary:  # before any peer listens for heartbeats
            build_early(vocabulary)
        model, kernels = open_model_and_kernels(settings)
        model = model.with_kv_dtype(attention.kv_dtype)
        has_experts = bool(model.spec.routed_layers) and not expert_workers
        self._ring = ring = open_ring(model, kernels, settings, attention, has_experts)
        self._device = kernels.device
        timeline = Timeline(settings.id)
        self._engine = engine = Engine(timeline, attention.max_jobs)

        max_rows = attention.max_batch_tokens
        end = LinkEnd.of(model, settings, kernels)
        if ring and settings.dram_bytes is not None:  # every token needs the dense layers, so they come first
            settings = replace(settings, dram_bytes=settings.dram_bytes - ring.status.dram_bytes)
        self._tables: LocalTables | RemoteRows | None = None
        if model.spec.memory_tables and expert_workers:
            self._tables = RemoteRows(expert_workers, placement, model.spec, end, kernels, max_rows, engine.wake)
        elif model.spec.memory_tables:
            self._tables = LocalTables(model, kernels, settings, attention)
        memory_tables = self._tables.tables if self._tables else None
        decoder = Decoder(model, kernels, attention.max_model_len, streamed=ring, memory_tables=memory_tables)
        drafting = DraftingModel.load(model, decoder, attention)

        self._experts: LocalExperts | RemoteExperts
        if expert_workers and model.spec.routed_layers:
            self._experts = RemoteExperts(expert_workers, placement, end, kernels, max_rows, engine.wake, timeline)
        else:
            budgets = budgets_on(kernels.device, settings, attention_room(model.spec, attention))
            self._experts = LocalExperts(model, kernels, max_rows, budgets)
        self._remotes = [own for own in (self._tables, self._experts) if isinstance(own, RemoteRows | RemoteExperts)]
        companion_bytes = drafting.decoder.block_bytes[0] if drafting else 0
        runner = build_runner(decoder, self._experts, attention, timeline, engine.on_launch, companion_bytes)
        if isinstance(runner, RunAheadRunner):
            runner.promise_next = engine.promise_next
        linked = self._experts.links if isinstance(self._experts, RemoteExperts) else []
        kernel_sets = {kernels.name, *(link.kernels for link in linked)}
        bits = _what_decides_bits(model.spec, settings, attention, kernel_sets)
        engine.system_fingerprint = f"fp_{hashlib.sha256(repr(bits).encode()).hexdigest()[:12]}"
        cache = runner.forward.cache
        manager = CacheManager(cache.blocks, model.spec.cache)
        scheduler = Scheduler(manager, max_rows, cache.max_running, attention.prefix_cache)
        self._speculator = speculator = build_speculator(attention, scheduler, runner, drafting)
        identity = bits, drafting and drafting.fingerprint
        self._kv_tiers = tiers = KvTiers(attention, scheduler, cache.tensors, identity, settings.secret, engine.post)
        self._long_prompts = long = LongPrompts(settings, attention, end, engine, scheduler, runner, tiers)
        self._encoders = Encoders(settings.secret, settings.peer_timeout_s, attention.recovery_timeout_s)
        self._images = ImageFetcher(scheduler, engine, self._encoders)
        steps = long.runner
        if isinstance(self._experts, LocalExperts):
            self._experts.store.forget_calls()
        else:
            steps = FailoverRunner(steps, self._experts)
        engine.start(scheduler, steps, self._before_step, self._after_step, speculator)

        self._service = EngineService(
            engine,
            settings.host,
            settings.peer_timeout_s,
            settings.secret,
            tiers.lender,
            long.server,
            long.sibling_port,
        )
        if long.orders:
            long.orders.address = str(self._service.address)
        self._status = WorkerStatus(
            kernels=kernels.name,
            experts=0 if expert_workers else model.spec.moe_layer_count * model.spec.experts,
            kv_cache_bytes=cache.size_bytes,
        )
        self.info = WorkerInfo(self._service.address, self.measure())

    def place(self, expert_workers: Mapping[str, Address], placement: Placement) -> None:
        """Use these expert workers and this placement. It returns at once, and takes effect between two steps."""
        for remote in self._remotes:
            remote.place(expert_workers, placement)

    def use_encoders(self, encoder_workers: Mapping[str, Address]) -> None:
        """Send images to these encoder workers from now on."""
        self._encoders.use(encoder_workers)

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
        speculation = self._speculator.measure() if self._speculator else None
        dense = self._ring.status if self._ring else None
        status.MergeFrom(WorkerStatus(kv_tiers=self._kv_tiers.measure(), speculation=speculation, dense=dense))
        status.MergeFrom(self._long_prompts.measure())
        if isinstance(self._experts, LocalExperts):
            status.MergeFrom(WorkerStatus(tiers=self._experts.store.measure() if status.experts else {}))
        if self._tables:
            status.MergeFrom(WorkerStatus(table_tiers=self._tables.measure()))
        if self._remotes:  # a peer counts as reached only if all links to it are open
            reached = [
                {link.peer_id: link.description for link in own.links if not link.failure} for own in self._remotes
            ]
            status.links.update({peer: kind for peer, kind in reached[-1].items() if peer in reached[0]})
            status.placement_version = min(own.placement_version for own in self._remotes)
        return status

    def close(self) -> None:
        self._engine.close()
        self._service.close()
        self._images.close()
        self._long_prompts.close()
        self._kv_tiers.close()
        self._experts.close()
        if isinstance(self._tables, RemoteRows):
            self._tables.close()
        if self._ring:
            self._ring.close()

    def _before_step(self) -> None:
        self._long_prompts.before_step()
        for remote in reversed(self._remotes):
            remote.apply_changes()

    def _after_step(self, tokens: int, seconds: float) -> None:
        self._images.after_step()
        self._long_prompts.after_step(seconds)
        self._kv_tiers.after_step(tokens, seconds)
