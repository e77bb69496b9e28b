"""The router without its network skins: admits a request, prepares it, picks workers and streams the answer."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import TypeVar

from moesaic.protos.contracts.settings import RouterSettings
from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import AuthenticationError, InvalidRequestError, OverloadedError, UnavailableError
from moesaic.protos.process.logs import log_event
from moesaic.protos.worker_pb2 import Job, Load
from moesaic.router.admission.auth import ANYONE, Access, Caller
from moesaic.router.admission.limits import Admission
from moesaic.router.core.preparer import Preparer
from moesaic.router.dispatch.assignment import Assigner
from moesaic.router.dispatch.backlog import Backlogs
from moesaic.router.dispatch.fallback import Fallback, Forwarded, can_forward
from moesaic.router.dispatch.generation import Generation
from moesaic.router.messages.checked import CheckedRequests, Rules
from moesaic.router.monitoring.metrics import Metrics
from moesaic.router.prompts.builder import Prompt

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
    """Belongs to one event loop."""

    def __init__(self, settings: RouterSettings, on_loopback: bool) -> None:
        self.settings = settings
        self.access = Access(settings.tenants, on_loopback)
        self.seating = Assigner(
            settings, lambda: self.preparer.vocabulary, lambda step: self.metrics.observe_step(step)
        )
        self.workers = self.seating.pool
        self._backlogs = Backlogs()
        self.metrics: Metrics = Metrics(self.total_load, lambda: self.ready)
        self.is_draining = False
        self._open_requests = self._served_here = 0  # until their clients have read them
        self._fallback = Fallback(settings.fallback) if settings.fallback else None
        self._admission = Admission(settings.max_requests, settings.max_prompt_tokens, settings.tenants)
        self.preparer: Preparer = Preparer(settings)

    @property
    def ready(self) -> bool:
        return bool(self.workers.serving) and not self.is_draining

    def total_load(self) -> Load:
        load = self.workers.total_load()
        load.waiting += len(self.seating.waiting)
        return load

    async def load_tokenizer(self) -> None:
        """Comes before any worker is added."""
        await self.preparer.load()

    @contextlib.asynccontextmanager
    async def generate(
        self, requests: CheckedRequests, caller: Caller, score_each_answer: bool = False
    ) -> AsyncIterator[Generation | Forwarded]:
        """Start requests that differ only in their prompts, all or none. Any refusal comes before the block is
        entered, and leaving it frees them on their workers.
        """
        arrived_s, tenant = time.monotonic(), ANYONE
        generation: Generation | Forwarded | None = None
        self._open_requests += 1
        try:
            tenant = self.access.tenant(caller)
            self.metrics.offered += 1
            async with contextlib.AsyncExitStack() as stack:
                if not self.ready:
                    generation = await self._forward(stack, requests, caller, tenant)
                generation = generation or await stack.enter_async_context(
                    self._serve(requests, caller, tenant, arrived_s, score_each_answer)
                )
                yield generation
        except BaseException as error:
            self._record(caller, tenant, _outcome(error), arrived_s, generation)
            raise
        finally:
            self._open_requests -= 1
        self._record(caller, tenant, generation.outcome, arrived_s, generation)

    @contextlib.contextmanager
    def reading(self, caller: Caller) -> Iterator[None]:
        """Surrounds the reading of a request for `generate`, and counts a refusal.

        A wrong key or a full queue is refused first, which spares receiving and parsing the request.
        """
        arrived_s, tenant = time.monotonic(), ANYONE
        self._open_requests += 1
        try:
            tenant = self.access.tenant(caller)
            self._admission.check_room(tenant, 1, arrived_s)
            yield
        except BaseException as error:
            if isinstance(error, OverloadedError):  # the autoscaler must see this demand too
                self.metrics.offered += 1
            self._record(caller, tenant, _outcome(error), arrived_s, None)
            raise
        finally:
            self._open_requests -= 1

    async def read(self, reader: Callable[[bytes, Rules], Result], content: bytes, caller: Caller) -> Result:
        return await self.preparer.read(reader, content, self.access.tenant(caller).name)

    async def tokenize(self, request: bytes, caller: Caller, add_special_tokens: bool = True) -> list[int]:
        tenant = self.access.tenant(caller)
        with self._admitted(tenant, 1):
            return await self.preparer.tokenize(request, add_special_tokens, tenant.name)

    async def detokenize(self, token_ids: Sequence[int], caller: Caller) -> str:
        tenant = self.access.tenant(caller)
        with self._admitted(tenant, 1):
            return await self.preparer.detokenize(token_ids, tenant.name)

    async def echoes(self, requests: CheckedRequests, caller: Caller) -> list[str]:
        """The text of each prompt of a generation that has started."""
        return await self.preparer.echoes(requests, self.access.tenant(caller).name)

    async def drain(self, timeout_s: float) -> None:
        """Take no more requests, and wait for those that are open."""
        self.is_draining, deadline_s = True, time.monotonic() + timeout_s
        self.workers.changed.set()
        while self._open_requests and time.monotonic() < deadline_s:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def close(self) -> None:
        self.is_draining = True
        await self.seating.close()
        if self._fallback:
            await self._fallback.close()
        self.preparer.close()

    async def _forward(
        self, stack: contextlib.AsyncExitStack, requests: CheckedRequests, caller: Caller, tenant: Tenant
    ) -> Forwarded | None:
        """None if it must stay here. A drain forwards only while it waits for this cluster's own streams."""
        if not self._fallback or not can_forward(requests, caller) or (self.is_draining and not self._served_here):
            return None
        async with contextlib.AsyncExitStack() as attempt:
            attempt.enter_context(self._admitted(tenant, requests.answers))
            try:
                call = self._fallback.generate(next(requests.parsed()), caller, self._charger(tenant))
                forwarded = await attempt.enter_async_context(call)
            except (UnavailableError, OverloadedError):
                if self.is_draining or not self.seating.has_hope:
                    raise
                self._admission.refund(tenant, time.monotonic())
                return None
            stack.push_async_exit(attempt.pop_all())
        self.metrics.forwarded.inc()
        return forwarded

    @contextlib.asynccontextmanager
    async def _serve(
        self, requests: CheckedRequests, caller: Caller, tenant: Tenant, arrived_s: float, score_each_answer: bool
    ) -> AsyncIterator[Generation]:
        if self.is_draining:
            raise UnavailableError("the cluster is stopping")
        kv_tokens = self.seating.largest_cache_tokens()
        with contextlib.ExitStack() as place:
            place.enter_context(self._admitted(tenant, requests.answers))
            prompts = await self.preparer.prepare(requests, tenant.name, kv_tokens)
            self._admission.check(tenant, "tokens", time.monotonic())  # again: a burst is charged only now
            prompt_tokens = _size_in_tokens(prompts)
            self._admission.hold_prompts(tenant, prompt_tokens)
            place.callback(self._admission.release_prompts, tenant, prompt_tokens)
            generation = Generation(
                self.settings.deployment.name,
                prompts,
                self.seating,
                self._backlogs,
                self.metrics,
                arrived_s,
                self._charger(tenant),
                place.close,
            )
            handicap_s = requests.priority * self.settings.ageing_s
            common = Job(request_id=caller.request_id, tenant=tenant.name, share=tenant.share, handicap_s=handicap_s)
            self._served_here += 1
            try:
                generation.start(common, self.preparer.tokenizer, score_each_answer)
                yield generation
            finally:
                self._served_here -= 1
                generation.close()

    def _charger(self, tenant: Tenant) -> Callable[[int], None]:
        return lambda tokens: self._admission.charge(tenant, tokens, time.monotonic())

    @contextlib.contextmanager
    def _admitted(self, tenant: Tenant, answers: int) -> Iterator[None]:
        self._admission.enter(tenant, answers, time.monotonic())
        try:
            yield
        finally:
            self._admission.leave(tenant, answers)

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


def _size_in_tokens(prompts: list[Prompt]) -> int:
    """The queue also holds the grammar and the sampling options. Four bytes of those count as a token."""
    other_bytes = len(prompts[0].grammar) + len(prompts) * prompts[0].sampling.ByteSize()
    return sum(len(prompt.tokens) for prompt in prompts) + other_bytes // 4


def _outcome(error: BaseException) -> str:
    return next((outcome for kind, outcome in _OUTCOMES.items() if isinstance(error, kind)), "error")
