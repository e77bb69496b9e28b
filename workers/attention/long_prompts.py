"""A worker's parts for long prompts, put together: splitting among siblings, and either end of the prefill pool."""

from moesaic.protos.admin_pb2 import WorkerStatus
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import AttentionSettings, WorkerSettings
from moesaic.protos.process.silence import heartbeat_interval_s
from moesaic.workers.attention.engine import Engine
from moesaic.workers.attention.execution.runner import ModelRunner
from moesaic.workers.attention.kv_tiers.tiers import KvTiers
from moesaic.workers.attention.prefill_orders import PrefillOrders
from moesaic.workers.attention.prefill_server import PrefillServer
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.step import Runner
from moesaic.workers.attention.splitting.host import Host
from moesaic.workers.attention.splitting.splitter import Splitter
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.exchange.siblings.opening import sibling_end


class LongPrompts:
    """The splitter, the host for siblings and the prefill pool's ends, as far as the settings ask for them."""

    def __init__(
        self,
        settings: WorkerSettings,
        attention: AttentionSettings,
        end: LinkEnd,
        engine: Engine,
        scheduler: Scheduler,
        runner: ModelRunner,
        tiers: KvTiers,
    ) -> None:
        self._splitter = self._host = self.orders = self.server = None
        if attention.split > 1:
            end = sibling_end(end, tiers.namespace.hex())
            self._splitter = Splitter(runner, scheduler, end, attention.split)
            self._host = Host(engine, scheduler, runner.forward, end, attention.split)
        self.runner: Runner = self._splitter or runner
        self.sibling_port = self._host.port if self._host else 0
        if Role.is_prefill_id(settings.id):
            self.server = PrefillServer(engine, scheduler.cache, tiers, heartbeat_interval_s(settings.peer_timeout_s))
        elif attention.prefill_min_tokens:
            self.orders = PrefillOrders(scheduler, tiers, settings, attention.prefill_min_tokens, engine.post)
            scheduler.fetchers.append(self.orders)

    def before_step(self) -> None:
        if self._host:
            self._host.before_step()

    def after_step(self, seconds: float) -> None:
        if self._splitter:
            self._splitter.after_step()
        if self.server:
            self.server.after_step(seconds)

    def measure(self) -> WorkerStatus:
        prefill = self.orders or self.server
        return WorkerStatus(
            split=self._splitter.counts if self._splitter else None,
            prefill=prefill.counts if prefill else None,
            kv_tiers={"prefill": self.orders.received} if self.orders else {},
        )

    def close(self) -> None:
        for part in (self._splitter, self._host):
            if part:
                part.close()
