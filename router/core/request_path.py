"""The path of a request, whichever API it came from: read, admit, prepare, assign to workers, and stream."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from moesaic.protos.contracts.settings import DeploymentSettings, RouterSettings
from moesaic.protos.errors import (
    AuthenticationError,
    ConfigError,
    InvalidRequestError,
    MoesaicError,
    OverloadedError,
    UnavailableError,
)
from moesaic.protos.worker_pb2 import Job, Load
from moesaic.router.admission.admitter import Admitter
from moesaic.router.admission.auth import Access, Caller
from moesaic.router.core.catalog import Catalog
from moesaic.router.core.deployment import Deployment
from moesaic.router.core.fallbacks import Fallbacks
from moesaic.router.core.open_request import OpenRequest
from moesaic.router.dispatch.backlog import Backlogs
from moesaic.router.dispatch.fallback import Forwarded
from moesaic.router.dispatch.generation import Generation
from moesaic.router.messages.checked import CheckedRequests, Reader, Result
from moesaic.router.messages.grpc_status import CLUSTER_IS_STOPPING
from moesaic.router.messages.served_models import UnknownModelError
from moesaic.router.monitoring.gauges.scheduler import SchedulerGauges
from moesaic.router.monitoring.metrics import Metrics
from moesaic.router.prompts.builder import PreparedPrompt
from moesaic.router.scheduling.learned import LearnedScheduler, priority_level_s

if TYPE_CHECKING:
    from moesaic.router.monitoring.spans import SpanSender


class Router:
    """The router without its ports. It holds the deployments and what they share, and belongs to one event loop."""

    def __init__(self, settings: RouterSettings, on_loopback: bool) -> None:
        self.settings = settings
        self.access = Access(settings.tenants, on_loopback)
        self.metrics = Metrics(self.total_load, lambda: self.ready)
        self.spans = _span_sender(settings.otlp_endpoint) if settings.otlp_endpoint else None
        self.ready_may_have_changed = asyncio.Event()  # the gRPC health service clears it
        self.is_draining = False
        self.catalog = Catalog(settings.deployment, self._new_deployment)
        self.metrics.registry.register(SchedulerGauges(self._learning_schedulers))
        self._admitter = Admitter(settings.max_requests, settings.max_prompt_tokens, settings.tenants)
        self._backlogs = Backlogs()
        self._fallbacks = Fallbacks(settings.fallback, self.catalog, self._admitter)
        self._why_draining = CLUSTER_IS_STOPPING
        self._open_requests: set[OpenRequest] = set()
        self._request_closed = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.catalog.can_serve and not self.is_draining

    @property
    def deployments(self) -> dict[str, Deployment]:
        """The deployments, by id."""
        return self.catalog.deployments

    @property
    def default_deployment(self) -> Deployment:
        """The deployment that answers most requests that name no model."""
        return self.catalog.default

    def total_load(self) -> Load:
        loads = [deployment.total_load() for deployment in self.deployments.values()]
        return Load(**{name: sum(getattr(own, name) for own in loads) for name in Load.DESCRIPTOR.fields_by_name})

    @contextlib.asynccontextmanager
    async def open_request(self, caller: Caller) -> AsyncIterator[OpenRequest]:
        """Surrounds `read`, `generate` and the sending of the replies. Leaving frees the request, and records it.

        A wrong key or a full queue is refused first, which saves receiving and parsing the request.
        """
        request = OpenRequest(caller)
        self._open_requests.add(request)
        try:
            async with request.cleanup, request.interruptible():
                request.tenant = self.access.tenant(caller)
                self._admitter.check_room(request.tenant, 1)
                yield request
        except BaseException as error:
            if isinstance(error, OverloadedError) and not request.deployment:  # the autoscaler must see this demand too
                max(self.deployments.values(), key=lambda own: own.open_requests).offered += 1
            self._record(request, error)
            raise
        else:
            self._record(request, None)
        finally:
            self._open_requests.remove(request)
            self._request_closed.set()

    async def read(self, reader: Reader[Result], content: bytes, caller: Caller) -> tuple[Deployment, Result]:
        """Parse and check what a client sent, and return it with the deployment that it is for.

        This is the one place where a request gets its deployment. The model's name is known only once the request is
        parsed, so a large request is parsed in the default deployment's sandbox.
        """
        tenant = self.access.tenant(caller)
        while True:
            parsing = self.default_deployment
            try:
                with parsing.in_use():
                    name, request = await parsing.preparer.read(
                        reader, content, self.catalog.usable_models(), tenant.name
                    )
            except UnknownModelError:
                self.catalog.check_complete()
                raise
            if name in self.deployments:  # or else it has been removed meanwhile
                return self.deployments[name], request

    async def generate(
        self, request: OpenRequest, deployment: Deployment, checked: CheckedRequests, score_each_answer: bool = False
    ) -> Generation | Forwarded:
        """Start the answers to all of a request's prompts, or refuse the request and start none."""
        request.deployment = deployment
        request.arrived_s = time.monotonic()  # latencies do not include the upload
        request.answers = checked.answers
        request.cleanup.enter_context(deployment.in_use())
        deployment.offered += 1
        if self.is_draining or not deployment.workers.serving:
            request.generation = await self._forward(request, deployment, checked)
        if not (request.generation or deployment.workers.serving):
            request.generation = await self._start_on_fallback_model(request, checked, score_each_answer)
        return request.generation or await self._start(request, deployment, checked, score_each_answer)

    async def tokenize(self, deployment: Deployment, request: bytes, caller: Caller) -> list[int]:
        tenant = self.access.tenant(caller)
        with self._admitter.admit(tenant, 1), deployment.in_use():
            return await deployment.preparer.tokenize(request, tenant.name)

    async def detokenize(self, deployment: Deployment, token_ids: Sequence[int], caller: Caller) -> str:
        tenant = self.access.tenant(caller)
        with self._admitter.admit(tenant, 1), deployment.in_use():
            return await deployment.preparer.detokenize(token_ids, tenant.name)

    async def drain(self, timeout_s: float) -> None:
        """Take no more requests, and wait for those that are open."""
        self.is_draining = True
        self.ready_may_have_changed.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._open_requests:
                    self._request_closed.clear()
                    await self._request_closed.wait()

    def reload(self, settings: RouterSettings) -> None:
        """Use new keys and limits, and end the open requests whose keys may no longer generate.

        If it raises, the fallback is still the old one, but all else has changed.
        """
        self.settings = settings
        self.access.set_tenants(settings.tenants)
        self._admitter.change(settings.max_requests, settings.max_prompt_tokens, settings.tenants)
        for deployment in self.deployments.values():
            deployment.model = replace(deployment.model, max_prompts=settings.max_requests)
            deployment.assigner.placer.settings = settings
        for request in list(self._open_requests):
            try:
                self.access.tenant(request.caller)
            except MoesaicError:
                request.interrupt(AuthenticationError("this request's API key is no longer valid"))
        try:
            self._fallbacks.change(settings.fallback)
        except OSError as error:
            raise ConfigError(f"cannot use router.fallback.tls_ca: {error.strerror}") from None

    async def close(self, reason: str = CLUSTER_IS_STOPPING) -> None:
        if not self.is_draining:
            self._why_draining = reason
        self.is_draining = True
        for deployment in list(self.deployments.values()):
            await deployment.close(self._why_draining)
        await self._fallbacks.close()

    def _new_deployment(self, settings: DeploymentSettings) -> Deployment:
        return Deployment(settings, self.settings, self.metrics.observe_step, self.ready_may_have_changed.set)

    async def _start_on_fallback_model(
        self, request: OpenRequest, checked: CheckedRequests, score_each_answer: bool
    ) -> Generation | None:
        """Start the request on the local fallback model. Return None if that is not serving, or cannot take it."""
        if not (other := self._fallbacks.deployment_for(checked)):
            return None
        request.cleanup.enter_context(other.in_use())
        try:
            generation = await self._start(request, other, checked, score_each_answer)
        except InvalidRequestError:  # such as a prompt that is too long for it
            self._admitter.charge(request.tenant, "requests", -1)  # it will be admitted a second time
            return None
        request.deployment = other
        other.offered += 1
        self.metrics.forwarded.inc()
        return generation

    async def _forward(
        self, request: OpenRequest, deployment: Deployment, checked: CheckedRequests
    ) -> Forwarded | None:
        if self.is_draining and not any(isinstance(other.generation, Generation) for other in self._open_requests):
            return None  # forwarded requests alone must not prolong a drain
        forwarded = await self._fallbacks.forward(
            request, checked, can_stay=lambda: not self.is_draining and deployment.assigner.can_wait
        )
        if forwarded:
            self.metrics.forwarded.inc()
        return forwarded

    async def _start(
        self, request: OpenRequest, deployment: Deployment, checked: CheckedRequests, score_each_answer: bool
    ) -> Generation:
        if self.is_draining:
            raise UnavailableError(self._why_draining)
        tenant = request.tenant
        kv_tokens = deployment.assigner.largest_cache_tokens()
        with contextlib.ExitStack() as attempt:
            attempt.enter_context(self._admitter.admit(tenant, checked.answers))
            prompts = await deployment.preparer.prepare(checked, tenant.name, kv_tokens)
            attempt.enter_context(self._admitter.admit_prompts(tenant, _size_in_tokens(prompts)))
            place_in_queue = request.cleanup.enter_context(attempt.pop_all())
        request.generation = generation = Generation(
            model=deployment.settings.name,
            deployment=deployment.settings.id,
            assigner=deployment.assigner,
            backlogs=self._backlogs,
            metrics=self.metrics,
            arrived_s=request.arrived_s,
            charge=functools.partial(self._admitter.charge, tenant, "tokens"),
            on_end=place_in_queue.close,
        )
        request.cleanup.callback(generation.close)
        job = Job(request_id=request.caller.request_id, tenant=tenant.name, share=tenant.share)
        job.handicap_s = checked.priority * priority_level_s(self.settings.scheduling, self.settings.ageing_s)
        generation.start(prompts, job, deployment.preparer.builder, score_each_answer)
        return generation

    def _learning_schedulers(self) -> dict[str, LearnedScheduler]:
        deployments = self.deployments if self.settings.scheduling == "learned" else {}
        return {name: own.assigner.placer.learned for name, own in deployments.items()}

    def _record(self, request: OpenRequest, error: BaseException | None) -> None:
        ended = request.end(error)
        self.metrics.observe_ended(ended)
        if self.spans:
            self.spans.record(ended)


def _span_sender(endpoint: str) -> "SpanSender":
    from moesaic.router.monitoring.spans import SpanSender  # so that OpenTelemetry is loaded only if it is used

    return SpanSender(endpoint)


def _size_in_tokens(prompts: list[PreparedPrompt]) -> int:
    """The room that prompts take in the queue. A token counts for 4 bytes of grammar or options, or 32 of images."""
    first = prompts[0]
    options_bytes = first.sampling.ByteSize() + (first.rules.ByteSize() if first.rules else 0)
    other_bytes = len(first.grammar) + len(prompts) * options_bytes
    image_bytes = sum(image.ByteSize() for image in first.images)
    return sum(len(prompt.tokens) for prompt in prompts) + other_bytes // 4 + image_bytes // 32
