"""The path of a request, whichever API it came from: read, admit, prepare, assign to workers, and stream."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from types import SimpleNamespace
from typing import TypeVar

from moesaic.protos.contracts.settings import RouterSettings
from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import AuthenticationError, InvalidRequestError, OverloadedError, UnavailableError
from moesaic.protos.process.logs import log_event
from moesaic.protos.worker_pb2 import Job, Load
from moesaic.router.admission.admitter import Admitter
from moesaic.router.admission.auth import ANYONE, Access, Caller
from moesaic.router.core.deployment import Deployment
from moesaic.router.dispatch.backlog import Backlogs
from moesaic.router.dispatch.fallback import Fallback, Forwarded, can_forward
from moesaic.router.dispatch.generation import Generation
from moesaic.router.messages.checked import CheckedRequests, Reader
from moesaic.router.messages.served_models import ServedModels
from moesaic.router.monitoring.metrics import Metrics
from moesaic.router.prompts.builder import PreparedPrompt

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_OUTCOMES: dict[type[BaseException], str] = {
    asyncio.CancelledError: "cancelled",
    AuthenticationError: "unauthenticated",
    InvalidRequestError: "invalid",
    OverloadedError: "overloaded",
    UnavailableError: "unavailable",
}


class Router:
    """The router without its ports. It holds the deployments and what they share, and belongs to one event loop."""

    def __init__(self, settings: RouterSettings, on_loopback: bool) -> None:
        self.settings = settings
        self.access = Access(settings.tenants, on_loopback)
        self.metrics = Metrics(self.total_load, lambda: self.ready)
        self.ready_may_have_changed = asyncio.Event()  # the gRPC health service clears it
        self.is_draining = False
        # It answers the requests that name no model, and the cluster's health and status are about it.
        self.default_deployment: Deployment = Deployment(
            settings.deployment, settings, self.metrics.observe_step, self.ready_may_have_changed.set
        )
        self.deployments = {settings.deployment.name: self.default_deployment}
        self._models = ServedModels(tuple(deployment.model for deployment in self.deployments.values()))
        self._admitter = Admitter(settings)
        self._backlogs = Backlogs()
        self._fallback = Fallback(settings.fallback) if settings.fallback else None
        # A request is open until its client has read all of it.
        self._open_requests = 0
        self._open_local_requests = 0  # those that this cluster answers, and not the fallback
        self._no_open_requests = asyncio.Event()

        # Shortcuts to the default deployment, for server.py.
        self.preparer = self.default_deployment.preparer
        self.workers = self.default_deployment.workers
        self.load_tokenizer = self.default_deployment.load_tokenizer
        self.seating = SimpleNamespace(seat_waiting=self.default_deployment.assigner.assign_waiting)

    @property
    def ready(self) -> bool:
        return self.default_deployment.is_serving and not self.is_draining

    def total_load(self) -> Load:
        return self.default_deployment.total_load()

    def find_deployment(self, model: str | None) -> Deployment:
        """The deployment that serves a model name. Raises UnknownModelError if there is none."""
        return self.deployments[self._models.find(model).name]

    @contextlib.contextmanager
    def reading(self, caller: Caller) -> Iterator[None]:
        """Surrounds the reading of a request for `generate`, and records it if it is refused.

        A wrong key or a full queue is refused first, which saves receiving and parsing the request.
        """
        arrived_s = time.monotonic()
        tenant = ANYONE
        self._open_requests += 1
        try:
            tenant = self.access.tenant(caller)
            self._admitter.check_room(tenant)
            yield
        except BaseException as error:
            if isinstance(error, OverloadedError):  # the autoscaler must see this demand too
                self.metrics.offered += 1
            self._record(caller, tenant, _outcome(error), arrived_s, None)
            raise
        finally:
            self._close_request()

    async def read(self, reader: Reader[Result], content: bytes, caller: Caller) -> tuple[Deployment, Result]:
        """Parse and check what a client sent, and return it with the deployment that it is for.

        This is the one place where a request gets its deployment. The model's name is known only once the request is
        parsed, so a large request is parsed in the default deployment's sandbox.
        """
        tenant = self.access.tenant(caller)
        name, request = await self.default_deployment.preparer.read(reader, content, self._models, tenant.name)
        return self.deployments[name], request

    @contextlib.asynccontextmanager
    async def generate(
        self, deployment: Deployment, requests: CheckedRequests, caller: Caller, score_each_answer: bool = False
    ) -> AsyncIterator[Generation | Forwarded]:
        """Start requests that differ only in their prompts. Either all of them start, or none does.

        Any refusal is raised before the block is entered. Leaving the block frees the requests on their workers.
        """
        arrived_s = time.monotonic()
        tenant = ANYONE
        generation: Generation | Forwarded | None = None
        self._open_requests += 1
        try:
            tenant = self.access.tenant(caller)
            self.metrics.offered += 1
            async with contextlib.AsyncExitStack() as stack:
                if self.is_draining or not deployment.is_serving:
                    generation = await self._forward(stack, deployment, requests, caller, tenant)
                generation = generation or await stack.enter_async_context(
                    self._serve(deployment, requests, caller, tenant, arrived_s, score_each_answer)
                )
                yield generation
        except BaseException as error:
            self._record(caller, tenant, _outcome(error), arrived_s, generation)
            raise
        finally:
            self._close_request()
        self._record(caller, tenant, generation.outcome, arrived_s, generation)

    async def tokenize(
        self, deployment: Deployment, request: bytes, caller: Caller, add_special_tokens: bool = True
    ) -> list[int]:
        tenant = self.access.tenant(caller)
        with self._admitter.admit(tenant, 1):
            return await deployment.preparer.tokenize(request, add_special_tokens, tenant.name)

    async def detokenize(self, deployment: Deployment, token_ids: Sequence[int], caller: Caller) -> str:
        tenant = self.access.tenant(caller)
        with self._admitter.admit(tenant, 1):
            return await deployment.preparer.detokenize(token_ids, tenant.name)

    async def echoes(self, deployment: Deployment, requests: CheckedRequests, caller: Caller) -> list[str]:
        """The text of each prompt of a generation that has started."""
        return await deployment.preparer.echoes(requests, self.access.tenant(caller).name)

    async def drain(self, timeout_s: float) -> None:
        """Take no more requests, and wait for those that are open."""
        self.is_draining = True
        self.ready_may_have_changed.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._open_requests:  # the count also touches zero between `reading` and `generate`
                    self._no_open_requests.clear()
                    await self._no_open_requests.wait()

    async def close(self) -> None:
        self.is_draining = True
        for deployment in self.deployments.values():
            await deployment.close()
        if self._fallback:
            await self._fallback.close()

    async def _forward(
        self,
        stack: contextlib.AsyncExitStack,
        deployment: Deployment,
        requests: CheckedRequests,
        caller: Caller,
        tenant: Tenant,
    ) -> Forwarded | None:
        """Pass a request on to the fallback cluster, or return None if it must stay here."""
        if not self._fallback or not can_forward(requests, caller):
            return None
        if self.is_draining and not self._open_local_requests:  # forwarded requests alone must not prolong a drain
            return None
        async with contextlib.AsyncExitStack() as attempt:
            attempt.enter_context(self._admitter.admit(tenant, requests.answers))
            charge = functools.partial(self._admitter.charge, tenant)
            try:
                call = self._fallback.generate(next(requests.parsed()), caller, charge)
                forwarded = await attempt.enter_async_context(call)
            except (UnavailableError, OverloadedError):
                if self.is_draining or not deployment.assigner.can_wait:
                    raise
                self._admitter.refund(tenant)
                return None
            stack.push_async_exit(attempt.pop_all())
        self.metrics.forwarded.inc()
        return forwarded

    @contextlib.asynccontextmanager
    async def _serve(
        self,
        deployment: Deployment,
        requests: CheckedRequests,
        caller: Caller,
        tenant: Tenant,
        arrived_s: float,
        score_each_answer: bool,
    ) -> AsyncIterator[Generation]:
        if self.is_draining:
            raise UnavailableError("the cluster is stopping")
        kv_tokens = deployment.assigner.largest_cache_tokens()
        with contextlib.ExitStack() as place_in_queue:
            place_in_queue.enter_context(self._admitter.admit(tenant, requests.answers))
            prompts = await deployment.preparer.prepare(requests, tenant.name, kv_tokens)
            place_in_queue.enter_context(self._admitter.admit_prompts(tenant, _size_in_tokens(prompts)))
            generation = Generation(
                model=deployment.settings.name,
                prompts=prompts,
                assigner=deployment.assigner,
                backlogs=self._backlogs,
                metrics=self.metrics,
                arrived_s=arrived_s,
                charge=functools.partial(self._admitter.charge, tenant),
                on_end=place_in_queue.close,
            )
            handicap_s = requests.priority * self.settings.ageing_s
            common = Job(request_id=caller.request_id, tenant=tenant.name, share=tenant.share, handicap_s=handicap_s)
            self._open_local_requests += 1
            try:
                generation.start(common, deployment.preparer.builder, score_each_answer)
                yield generation
            finally:
                self._open_local_requests -= 1
                generation.close()

    def _close_request(self) -> None:
        self._open_requests -= 1
        if not self._open_requests:
            self._no_open_requests.set()

    def _record(
        self, caller: Caller, tenant: Tenant, outcome: str, arrived_s: float, generation: Generation | Forwarded | None
    ) -> None:
        self.metrics.requests.labels(outcome).inc()
        log_event(
            logger,
            "request ended",
            request_id=caller.request_id,
            tenant=tenant.name,
            outcome=outcome,
            prompt_tokens=generation.usage.prompt_tokens if generation else 0,
            completion_tokens=generation.usage.completion_tokens if generation else 0,
            duration_s=round(time.monotonic() - arrived_s, 4),
        )


def _size_in_tokens(prompts: list[PreparedPrompt]) -> int:
    """The room that prompts take in the queue. Four bytes of their grammar and options count as one token."""
    other_bytes = len(prompts[0].grammar) + len(prompts) * prompts[0].sampling.ByteSize()
    return sum(len(prompt.tokens) for prompt in prompts) + other_bytes // 4


def _outcome(error: BaseException) -> str:
    return next((outcome for kind, outcome in _OUTCOMES.items() if isinstance(error, kind)), "error")
