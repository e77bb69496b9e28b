"""The deployments that a router has, and which requests each of them gets."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from moesaic.protos.contracts.settings import DeploymentSettings, Traffic
from moesaic.protos.errors import UnavailableError
from moesaic.protos.process.network import Address
from moesaic.router.core.deployment import Deployment
from moesaic.router.dispatch.worker_pool import WorkerPool
from moesaic.router.messages.served_models import ServedModel, UnknownModelError, find_model


class Catalog:
    """A router's deployments and their shares. It always has one, though the first starts without its tokenizer."""

    def __init__(self, first: DeploymentSettings, new_deployment: Callable[[DeploymentSettings], Deployment]) -> None:
        self.deployments = {first.id: new_deployment(first)}  # by id
        self.first_id = first.id
        self._new_deployment = new_deployment
        self._traffic: Sequence[Traffic] = [Traffic(first.id, first.name, 1.0)]
        self._workers: tuple[Mapping[str, Address], Collection[str], Mapping[str, int], Mapping[str, str]] | None = None

    @property
    def default(self) -> Deployment:
        """The deployment with the largest share of the first model name."""
        models = self.models()
        return self.deployments[find_model(models, None).id] if models else next(iter(self.deployments.values()))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(model.name for model in self.models() if model.share))

    @property
    def pools(self) -> list[WorkerPool]:
        """The attention and prefill pools of all deployments."""
        return [pool for deployment in self.deployments.values() for pool in deployment.pools]

    @property
    def can_serve(self) -> bool:
        """Whether any model has a worker."""
        return any(self.deployments[model.id].workers.serving for model in self.models() if model.share)

    def models(self) -> list[ServedModel]:
        """The deployments with their shares. One without a worker is passed over, if another of its name has one."""
        known = [(own, self.deployments[own.id]) for own in self._traffic if own.id in self.deployments]
        if len(known) == 1 and known[0][0].share == 1:
            return [known[0][1].model]
        able = {own.id for own, deployment in known if own.share and deployment.workers.serving}
        able_names = {own.name for own, _ in known if own.id in able}
        models = [
            replace(deployment.model, share=own.share, is_passed_over=own.name in able_names and own.id not in able)
            for own, deployment in known
        ]
        return models if any(model.share for model in models) else []

    def find(self, name: str | None) -> Deployment:
        try:
            return self.deployments[find_model(self.usable_models(), name).id]
        except UnknownModelError:
            self.check_complete()
            raise

    def usable_models(self) -> list[ServedModel]:
        """As `models`, but it raises while a request that names no model could get the wrong one."""
        models = self.models()
        if not models or models[0].name != self._traffic[0].name:
            raise UnavailableError("this router is still loading the cluster's models")
        return models

    def check_complete(self) -> None:
        """Raise if an unknown name may only be one that this router has not loaded yet."""
        if self._workers is None or any(own.id not in self.deployments for own in self._traffic):
            raise UnavailableError("this router is still loading the cluster's models") from None

    async def add(self, settings: DeploymentSettings) -> None:
        deployment = self._new_deployment(settings)
        try:
            await deployment.load_tokenizer()
        except BaseException:
            await deployment.close()
            raise
        if self.deployments.setdefault(settings.id, deployment) is not deployment:  # two controllers asked for it
            await deployment.close()
        if self._workers:
            self.set_workers(*self._workers)

    async def remove(self, name: str) -> None:
        if deployment := self.deployments.pop(name, None):
            await deployment.close(f"the deployment {name} has been removed")

    def set_traffic(self, traffic: Sequence[Traffic]) -> None:
        self._traffic = traffic

    def set_workers(
        self,
        addresses: Mapping[str, Address],
        in_service: Collection[str],
        groups: Mapping[str, int],
        owners: Mapping[str, str],
    ) -> None:
        """Give each deployment its workers. A worker that `owners` leaves out belongs to the first deployment."""
        self._workers = addresses, in_service, groups, owners
        for name, deployment in self.deployments.items():
            own = {key: value for key, value in addresses.items() if owners.get(key, self.first_id) == name}
            deployment.set_workers(own, own.keys() & in_service, groups)
