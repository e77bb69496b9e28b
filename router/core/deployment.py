"""The router's side of a deployment."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping

from moesaic.protos.contracts.checkpoint_files import unchanged_small_files
from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.router_report import DeploymentReport
from moesaic.protos.contracts.settings import DeploymentSettings, RouterSettings
from moesaic.protos.process.network import Address
from moesaic.protos.worker_pb2 import Load, Step
from moesaic.router.core.preparer import Preparer
from moesaic.router.dispatch.assignment import Assigner
from moesaic.router.messages.grpc_status import CLUSTER_IS_STOPPING
from moesaic.router.messages.served_models import ServedModel


class Deployment:
    """One checkpoint that the router serves, with its settings, its tokenizer and its attention workers.

    A request stays with the deployment that it began on. If its worker is lost, only another worker of the same
    deployment takes it over.
    """

    def __init__(
        self,
        settings: DeploymentSettings,
        router_settings: RouterSettings,
        on_step: Callable[[Step], None],
        on_workers_changed: Callable[[], None],
    ) -> None:
        self.settings = settings
        self.model = ServedModel(
            id=settings.id,
            name=settings.name,
            vocab_size=settings.vocab_size,
            context_tokens=settings.max_model_len,
            max_prompts=router_settings.max_requests,
            has_default_max_tokens="max_tokens" in settings.sampling.values,
        )
        self.preparer = preparer = Preparer(settings)
        self.assigner = Assigner(router_settings, settings, lambda: preparer.vocabulary, on_step, on_workers_changed)
        self.workers = self.assigner.pool
        self.pools = self.workers, self.assigner.prefill_pool
        self.offered = self.finished = 0  # requests, for the autoscaler
        self.open_requests = 0
        self.has_tokenizer = False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """The controller does not remove a deployment while a request is within this block."""
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    def report(self) -> DeploymentReport:
        return DeploymentReport(self.offered, self.finished, self.open_requests, self.total_load())

    def total_load(self) -> Load:
        """The workers' load, with the answers that wait for a worker."""
        load = self.workers.total_load()
        load.waiting += len(self.assigner.waiting)
        return load

    async def load_tokenizer(self) -> None:
        """Load the tokenizer and start the sandbox. Call this before any worker is added."""
        with unchanged_small_files(self.settings.folder, self.settings.digests):
            await self.preparer.load()
        self.has_tokenizer = True

    def set_workers(
        self, addresses: Mapping[str, Address], in_service: Collection[str], groups: Mapping[str, int]
    ) -> None:
        """Keep a stream to each of these workers, and send requests to those that are `in_service`."""
        prefill = {name: address for name, address in addresses.items() if Role.is_prefill_id(name)}
        attention = {name: address for name, address in addresses.items() if name not in prefill}
        self.assigner.prefill_pool.update(prefill, prefill.keys() & in_service, groups)
        self.workers.update(attention, set(in_service).difference(prefill), groups)
        self.assigner.assign_waiting()

    async def close(self, reason: str = CLUSTER_IS_STOPPING) -> None:
        """End every open answer with an UnavailableError, and stop the sandbox."""
        await self.assigner.close(reason)
        self.preparer.close()
