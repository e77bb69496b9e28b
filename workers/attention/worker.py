"""An attention worker, put together from its parts."""

from collections.abc import Mapping

from moesaic.protos.admin_pb2 import WorkerStatus
from moesaic.protos.network import Address
from moesaic.protos.placement import Placement
from moesaic.protos.settings import AttentionSettings, WorkerInfo, WorkerSettings
from moesaic.workers.attention.assembly import assemble_runner
from moesaic.workers.attention.blocks import BlockPool
from moesaic.workers.attention.engine import Engine
from moesaic.workers.attention.scheduler import Scheduler
from moesaic.workers.attention.service import EngineService
from moesaic.workers.exchange.remote import RemoteExperts
from moesaic.workers.exchange.seam import Experts
from moesaic.workers.exchange.terms import LinkEnd
from moesaic.workers.experts.local import LocalExperts
from moesaic.workers.experts.store import budgets_on
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.startup import measure_device, naming_full_gpu, open_model_and_kernels
from moesaic.workers.timeline import Timeline


class AttentionWorker:
    @naming_full_gpu()
    def __init__(
        self,
        settings: WorkerSettings,
        attention: AttentionSettings,
        expert_workers: Mapping[str, Address],
        placement: Placement,
    ) -> None:
        """Loads the model and starts to serve. With no `expert_workers`, it loads the experts too."""
        model, kernels = open_model_and_kernels(settings)
        decoder = Decoder(model, kernels, attention.max_model_len)
        self._device = kernels.device
        timeline = Timeline(settings.id)
        self._engine = engine = Engine(timeline)

        max_rows, end = attention.max_batch_tokens, LinkEnd.of(model, settings, kernels.device)
        links: dict[str, str] = {}
        self._experts: Experts
        if expert_workers:
            self._experts = remote = RemoteExperts(
                expert_workers, placement, end, kernels, max_rows, engine.fail, timeline
            )
            links = {link.peer_id: link.description for link in remote.links}
        else:
            kv_bytes = 0 if attention.kv_cache_may_shrink else attention.kv_cache_bytes
            self._experts = LocalExperts(model, kernels, max_rows, budgets_on(kernels.device, settings, kv_bytes))
        runner, blocks = assemble_runner(decoder, self._experts, attention, timeline)
        if isinstance(self._experts, LocalExperts):
            self._experts.store.forget_calls()
        engine.start(Scheduler(BlockPool(blocks), max_rows, attention.max_running, attention.prefix_cache), runner)

        self._service = EngineService(engine, settings.host, settings.peer_timeout_s, settings.secret)
        status = WorkerStatus(
            kernels=kernels.name,
            experts=0 if links else model.spec.layers * model.spec.experts,
            kv_cache_bytes=blocks * decoder.block_bytes,
            links=links,
            tiers=self.measure().tiers,
        )
        self.info = WorkerInfo(self._service.address, status)

    def measure(self) -> WorkerStatus:
        """The fields of the status that change while it serves."""
        status = measure_device(self._device)
        if isinstance(self._experts, LocalExperts):
            status.MergeFrom(WorkerStatus(tiers=self._experts.store.measure()))
        return status

    def close(self) -> None:
        self._engine.close()
        self._service.close()
        self._experts.close()
