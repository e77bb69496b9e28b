"""An attention worker, put together from its parts."""

from collections.abc import Mapping

from moesaic.protos.errors import ConfigError
from moesaic.protos.network import Address
from moesaic.protos.placement import Placement
from moesaic.protos.settings import AttentionSettings, WorkerInfo, WorkerSettings
from moesaic.workers.attention.blocks import BlockPool
from moesaic.workers.attention.engine import Engine
from moesaic.workers.attention.runner import ModelRunner
from moesaic.workers.attention.scheduler import Scheduler
from moesaic.workers.attention.service import EngineService
from moesaic.workers.exchange.caller import connect
from moesaic.workers.exchange.remote import RemoteExperts
from moesaic.workers.exchange.seam import Experts
from moesaic.workers.exchange.terms import LinkTerms
from moesaic.workers.experts.local import LocalExperts
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.startup import open_model_and_kernels


class AttentionWorker:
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
        cache_shape = decoder.cache_shape(attention.kv_cache_bytes)
        if not (blocks := cache_shape[1]):
            raise ConfigError(f"attention.kv_cache of {attention.kv_cache_bytes:,} bytes is less than one block")

        max_rows = attention.max_batch_tokens
        self._engine = engine = Engine(
            Scheduler(BlockPool(blocks), max_rows, attention.max_running, attention.prefix_cache)
        )
        self._experts: Experts
        if expert_workers:
            terms = LinkTerms.of(model, settings)
            links = {
                peer_id: connect(peer_id, address, terms, max_rows, settings.peer_timeout_s, engine.fail)
                for peer_id, address in expert_workers.items()
            }
            self._experts = RemoteExperts(links, placement, terms, kernels, max_rows)
        else:
            self._experts = LocalExperts(model, kernels, max_rows)
        engine.start(ModelRunner(decoder, allocate(cache_shape, kernels.dtype), self._experts))

        self._service = EngineService(engine, settings.host, settings.peer_timeout_s)
        held = 0 if expert_workers else model.spec.layers * model.spec.experts
        self.info = WorkerInfo(self._service.address, kernels.name, held)

    def close(self) -> None:
        self._engine.close()
        self._service.close()
        self._experts.close()
